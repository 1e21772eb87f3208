"""From a user's rows to dialogues, in whichever layout the rows have."""

import logging
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from raydialog.config.data import ColumnSettings
from raydialog.data.example import Dialogue, Example, Message
from raydialog.data.readers.columns import HEADINGS, MESSAGES, Layout, Names, layout_of
from raydialog.data.readers.records import Cell, Record, format_of, listed, read_records
from raydialog.data.readers.text import read_text
from raydialog.data.readers.turns import (
    MARKED_BAD,
    WrittenTurn,
    as_text,
    dialogue_of,
    from_json,
    read_turns,
    said,
    system_replies_under,
    to_json,
    truth,
    turns_in,
)
from raydialog.errors import InputError

log = logging.getLogger(__name__)

_USUAL = ColumnSettings()
_TRANSCRIPT = re.compile(r"(?:^\s*|\n\s*\n)(Human|Assistant):")


@dataclass(slots=True)
class _Row:
    """A conversation, before the rest of its file has shown how its roles and label are meant."""

    turns: list[WrittenTurn]
    label: Any = None
    details: dict[str, Any] = field(default_factory=dict)
    """The other fields of its `Dialogue`."""


def read_dialogues(
    path: Path, skipped: Counter[str], columns: ColumnSettings = _USUAL
) -> Iterable[Dialogue]:
    if format_of(path) == ".txt":
        return read_text(path, skipped)
    return dialogues_in(_records(path, columns), skipped, columns)


def dialogues_in(
    records: Iterable[Record], skipped: Counter[str], columns: ColumnSettings = _USUAL
) -> Iterator[Dialogue]:
    """The dialogues in all the rows of one file."""
    rows = _rows(records, skipped, columns)
    system_replies = system_replies_under(row.turns for row in rows)
    # Labels of other kinds, such as 0, 1 and 2, are classes and not judgements.
    are_judgements = all(truth(row.label) is not None for row in rows if row.label is not None)
    rows.reverse()
    while rows:
        row = rows.pop()
        dialogue = dialogue_of(row.turns, system_replies, **row.details)
        is_bad = row.label is False or (are_judgements and truth(row.label) is False)
        if is_bad and dialogue.replies:
            skipped[MARKED_BAD] += len(dialogue.replies)
            continue
        if are_judgements and row.label is not None and dialogue.replies:
            unused = (name for name in dialogue.unused if name.lower() not in ("label", "kto_tag"))
            dialogue = replace(dialogue, unused=tuple(unused))
        yield dialogue


def read_contexts(path: str, columns: ColumnSettings = _USUAL) -> list[Example]:
    """What each row of a file asks a reply to, with its reference if it has one."""
    records = list(_records(path, columns))
    # In a file that `generate` wrote, `response` is a model's reply and never a reference.
    if any(record.has("reference", "responses") for record in records) and not columns.response:
        records = [_with_context(record.without("response")) for record in records]
    elif any(record.has("response") for record in records):
        log.warning(
            "%s: taking each row's response as its reference; if a model wrote them, "
            "scores of the output will measure agreement with that model",
            path,
        )
    rows, examples = _rows(records, Counter(), columns), []
    system_replies = system_replies_under(row.turns for row in rows)
    for row in rows:
        turns, tools = dialogue_of(row.turns, system_replies).turns, row.details["tools"]
        reference = "" if row.details.get("excerpt") else None
        if turns and turns[-1].role == "assistant" and row.turns[-1].is_taught:
            turns, reference = turns[:-1], turns[-1].content.strip()
        examples.append(Example(turns, reference, tools=from_json(tools) or None))
    return examples


def _with_context(record: Record) -> Record:
    """Beside a `reference`, all of a row's messages are its context, whoever spoke last."""
    if not record.has("reference") or record.has("context", "prompt") or not record.has(*MESSAGES):
        return record
    with record.field(*MESSAGES) as messages:
        return Record.of({**record.row, "context": messages}, record.where)


def _records(path: str | Path, columns: ColumnSettings) -> Iterator[Record]:
    return read_records(path, (*HEADINGS, *(name for _, name in columns if name)))


def _rows(records: Iterable[Record], skipped: Counter[str], columns: ColumnSettings) -> list[_Row]:
    rows: list[_Row] = []
    by_group: dict[str, _Row] = {}
    timed: defaultdict[str, list[tuple[float | None, list[WrittenTurn]]]] = defaultdict(list)
    for record in records:
        try:
            layout = layout_of(tuple(record.fields), columns)
        except InputError as error:
            raise InputError(f"{record.where}: {error}") from None
        if not layout.speaker:
            rows.append(_conversation(record, layout, skipped))
            continue
        if not (group := record.text(*layout.group).strip()):
            raise InputError(f"{record.where}: {layout.group[0]!r} is empty")
        if group not in by_group:
            by_group[group] = _Row(_instructions(record, layout), None, _details(record, layout))
            rows.append(by_group[group])
        with record.field(*layout.speaker):
            turns = list(said(turns_in(record.fields, skipped, layout.keys), skipped))
        when = _time(record.fields[layout.order[0]]) if layout.order else None
        timed[group].append((when, turns))
    for group, messages in timed.items():
        if all(when is not None for when, _ in messages):
            messages.sort(key=lambda message: message[0] or 0.0)
        by_group[group].turns += [turn for _, turns in messages for turn in turns]
    return rows


def _time(value: Any) -> float | None:
    """A message's place in time, if it is a number or an ISO date. Other dates are ambiguous."""
    with suppress(TypeError, ValueError):
        return float(value)
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(str(value).strip()).timestamp()
    return None


def _conversation(record: Record, layout: Layout, skipped: Counter[str]) -> _Row:
    """The conversation in a row that holds a whole one."""
    details, replies = _details(record, layout), layout.response or layout.chosen
    if layout.messages:
        with record.field(*layout.messages) as value:
            if not isinstance(items := listed(value or []), list):
                raise InputError(f"expected a list of turns, not {items!r:.60}")
            turns = read_turns(items, skipped, keys=layout.keys)
    else:
        turns, details["is_text"] = _context(record, layout, skipped)
        turns = [turn._replace(is_taught=False) for turn in turns]
        details["excerpt"] = bool(replies) and layout.context != ("instruction",)
    is_answered = layout.messages and turns and turns[-1].message.role == "assistant"
    if replies and (layout.chosen or not is_answered):
        reply = _reply(record, layout, skipped)
        if layout.chosen and reply and reply[0].message.role != "assistant":  # It has the prompt.
            turns, details["excerpt"], details["is_text"] = reply, False, False
        elif turns:
            turns[-1 if is_answered else len(turns) :] = reply  # It may end in the rejected one.
    if not replies and turns:
        details["is_prompt"] = not layout.messages or turns[-1].message.role == "user"
    instructions = _instructions(record, layout)
    if turns and [turn.message for turn in instructions] != [turns[0].message]:
        turns = instructions + turns
    label = _value(record, layout.label)
    return _Row(turns, False if truth(_value(record, layout.weight)) is False else label, details)


def _context(
    record: Record, layout: Layout, skipped: Counter[str]
) -> tuple[list[WrittenTurn], bool]:
    """The turns before the reply, and whether they were given as one string."""
    turns: list[WrittenTurn] = []
    for name in layout.history:
        with record.field(name) as value:
            earlier = listed(value) or []
            if not isinstance(earlier, list):
                raise InputError(f"expected a list of earlier turns, not {earlier!r:.60}")
            flat = [each for item in earlier for each in (item if type(item) is list else [item])]
            turns += read_turns(flat, skipped, keys=layout.keys)
    texts, is_text = [], not turns
    for name in layout.context[:1] + layout.passage:
        with record.field(name) as value:
            if isinstance(value := listed(value), list):
                turns += read_turns(value, skipped, (len(value) - 1) % 2, layout.keys)
                is_text = False
            elif layout.chosen and _TRANSCRIPT.match(as_text(value)):
                turns += _transcript(value)
            else:
                texts.append(as_text(value).strip())
    if question := "\n\n".join(filter(None, texts)):
        turns.append(WrittenTurn(Message("user", question)))
    return turns, is_text and len(turns) == 1


def _reply(record: Record, layout: Layout, skipped: Counter[str]) -> list[WrittenTurn]:
    """What a row has as its reply: text, a message, several of them, or a whole transcript."""
    with record.field(*(layout.response or layout.chosen)) as value:
        items = [value] if isinstance(value, Mapping) else listed(value)
        if isinstance(value, Cell) and value.startswith("{"):  # It may be one message, written out.
            items = listed(Cell(f"[{value}]"))
        if isinstance(items, list) and items and all(_is_turn(item, layout) for item in items):
            return read_turns(items, skipped, keys=layout.keys)
        text = str(as_text(value)).strip()
        if layout.chosen and _TRANSCRIPT.match(text):
            return _transcript(text)
        return [WrittenTurn(Message("assistant", text))] if text else []


def _is_turn(item: Any, layout: Layout) -> bool:
    return isinstance(item, Mapping) and any(str(k).lower() in layout.keys.speaker for k in item)


def _transcript(text: str) -> list[WrittenTurn]:
    """The turns of Anthropic's HH format, in which each follows a blank line and its speaker."""
    _, *pieces = _TRANSCRIPT.split(text)
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return read_turns([{"role": role, "text": words} for role, words in pairs], Counter())


def _instructions(record: Record, layout: Layout) -> list[WrittenTurn]:
    text = record.text(*layout.system) if layout.system else ""
    return [WrittenTurn(Message("system", sys.intern(text)))] if text.strip() else []


def _details(record: Record, layout: Layout) -> dict[str, Any]:
    """A row's id, tools and other columns."""
    tools = from_json(_value(record, layout.tools)) or []
    has_schemas = isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)
    others, unused = _other_columns(tuple(record.row), layout, has_schemas)
    return {
        "group": record.text(*layout.group).strip() if layout.group else None,
        "tools": sys.intern(to_json(tools)) if tools and has_schemas else "",
        "columns": to_json({name: record.row[name] for name in others}) if others else "",
        "unused": unused,
    }


@lru_cache(maxsize=256)
def _other_columns(names: Sequence[str], layout: Layout, has_schemas: bool) -> tuple[Names, Names]:
    """The columns that travel to the reward, and those of them that reading doesn't use."""
    read = layout.spoken + layout.tools * has_schemas
    others = tuple(name for name in names if name.strip().lower() not in read)
    return others, tuple(name for name in others if name.strip().lower() not in layout.used)


def _value(record: Record, names: Names) -> Any:
    """A column's value, or None if the row has no such column or leaves it empty."""
    value = record.fields[names[0]] if names else None
    return None if value == "" or value != value else value
