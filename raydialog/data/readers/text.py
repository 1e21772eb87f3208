"""Dialogues in plain text, whose lines may name their speakers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path

from raydialog.data.example import Dialogue
from raydialog.data.readers.records import open_text, reading
from raydialog.data.readers.turns import (
    SPEAKERS,
    WrittenTurn,
    dialogue_of,
    read_turns,
    system_replies_under,
)
from raydialog.errors import InputError

_END_OF_TURN = "__eou__"
_LABEL = re.compile(r"([^\W\d][\w#-]{0,19}(?: [\w#-]{1,15})?) ?[:：](?!//)\s*")
_NUMBER = re.compile(r"(\d{1,9})[.):]?\s")
_STRUCTURES = {
    "fields with tabs between them, as in ParlAI's format": re.compile(r"\t"),
    "fields with separators between them": re.compile(r"\+\+\+\$\+\+\+|\|\|\|| \| "),
    "JSON": re.compile(r'^(\{\s*"|\[\s*[{"])'),
    "a time before the text": re.compile(r"^[\[(]?([\d/.-]{8,10}[ ,T]+)?\d\d?:\d\d"),
    "a tag before the text": re.compile(r"^(\[[\w ]{1,20}\]|<[\w |]{1,20}>)"),
}

Line = tuple[int, str]
"""A line's number in its file, and its text."""


def read_text(path: Path, skipped: Counter[str]) -> Iterator[Dialogue]:
    """A dialogue a line with `__eou__` after each turn, or a turn a line with blanks between."""
    with reading(path), open_text(path) as file:
        lines = [(number, line.strip()) for number, line in enumerate(file, 1)]
    if _END_OF_TURN in next((text for _, text in lines if text), ""):
        split = ((n, text.removesuffix(_END_OF_TURN).split(_END_OF_TURN)) for n, text in lines)
        blocks = [[(n, turn.strip()) for turn in turns] for n, turns in split if turns != [""]]
    else:
        blocks = [list(run) for filled, run in groupby(lines, lambda n: bool(n[1])) if filled]
    is_labelled = _is_labelled(path, [line for block in blocks for line in block])
    conversations: list[list[WrittenTurn]] = []
    for block in blocks:
        try:
            items = _labelled(block) if is_labelled else [text for _, text in block]
            conversations.append(read_turns(items, skipped))
        except InputError as error:
            raise InputError(f"{path}, the dialogue at line {block[0][0]}: {error}") from None
    system_replies = system_replies_under(conversations)
    return (dialogue_of(turns, system_replies) for turns in conversations)


def _is_labelled(path: Path, lines: Sequence[Line]) -> bool:
    """Whether the lines name their speakers. Lines with any other structure are refused."""

    def refusal(line: Line, structure: str) -> InputError:
        return InputError(
            f"{path}, line {line[0]}: the lines have {structure}, so they are not plain turns; "
            "label them User: and Assistant:, or save them as .jsonl, .csv or .tsv"
        )

    for structure, pattern in _STRUCTURES.items():
        if 2 * len(found := [line for line in lines if pattern.search(line[1])]) > len(lines):
            raise refusal(found[0], structure)
    numbers = (int(match[1]) if (match := _NUMBER.match(text)) else -2 for _, text in lines)
    if 5 * sum(after == before + 1 for before, after in pairwise(numbers)) > 2 * len(lines):
        raise refusal(lines[0], "numbers")
    labels = [(match[1].lower(), line) for line in lines if (match := _LABEL.match(line[1]))]
    strangers = [(label, line) for label, line in labels if label not in SPEAKERS]
    is_labelled = 5 * (len(labels) - len(strangers)) > len(lines)
    # Among labelled turns, a few such lines are only the later lines of a turn, as "Note: ..." is.
    if len(strangers) > len(lines) / (10 if is_labelled else 2):
        raise refusal(strangers[0][1], f"labels such as {strangers[0][0]!r}, whose role is unknown")
    return is_labelled


def _labelled(block: Sequence[Line]) -> list[dict[str, str]]:
    """The turns of a dialogue. A line without a label goes on with the turn before it."""
    turns: list[tuple[str, list[str]]] = []
    for _, text in block:
        if (match := _LABEL.match(text)) and match[1].lower() in SPEAKERS:
            turns.append((match[1], [text[match.end() :]]))
        elif turns:
            turns[-1][1].append(text)
        else:
            raise InputError("its first line names no speaker, though the file's others do")
    return [{"role": role, "text": "\n".join(texts)} for role, texts in turns]
