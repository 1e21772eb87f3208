"""Reading ratings and preferences, in the layouts that a corpus may have."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from raydialog.data.example import Dialogue, Message
from raydialog.data.readers.columns import MESSAGES
from raydialog.data.readers.layouts import dialogues_in
from raydialog.data.readers.records import Record, read_records
from raydialog.data.readers.turns import truth
from raydialog.errors import InputError
from raydialog.evaluation.study import read_key, read_votes
from raydialog.rewards.feedback.holding_out import check_enough
from raydialog.storage import user_path

SCORE = ("score", "s_output", "rating")
RESPONSE = ("response", "output", "reply", "completion")
_CONTEXT = ("context", "prompt", "instruction", *MESSAGES)
# The corpus reader would take one of these for the reply, or leave out a row because of it.
_WITHHELD = {*RESPONSE, "reference", "chosen", "rejected", "label", "kto_tag", "weight"}


@dataclass(frozen=True)
class Feedback:
    """One row: a rating of one reply, or a preference for the first of two."""

    file: str
    replies: tuple[Dialogue, ...]
    """Each as the whole conversation that it ends."""
    rating: float | None = None


def read_feedback(paths: Sequence[Path], question: str = "relevance") -> list[Feedback]:
    """Files of ratings or of preferences, and the answers to one question of studies."""
    rows = [row for path in dict.fromkeys(paths) for row in _feedback(path, question)]
    check_enough(paths, [(row.file, row.replies[0].turns[:-1], row.rating) for row in rows])
    return rows


def _feedback(path: Path, question: str) -> list[Feedback]:
    if user_path(path).is_dir():
        return _study(path, question)
    records = _records(path)
    replies = _replies(records)
    if len(replies[0]) == 2:
        return [Feedback(str(path), pair) for pair in replies]
    ratings = map(_rating, records)
    return [Feedback(str(path), *row) for row in zip(replies, ratings, strict=True)]


def read_replies(path: Path) -> list[tuple[Dialogue, ...]]:
    """Each row's reply, or its chosen and rejected ones. The rows need no ratings."""
    return _replies(_records(path))


def _records(path: Path) -> list[Record]:
    if not (records := list(read_records(path))):
        raise InputError(f"{path} has no rows")
    return records


def _rating(record: Record) -> float:
    """A row's score or, if it has only a thumb up or down as its label, 1 or 0."""
    thumb = None if record.has(*SCORE) else truth(record.fields.get("label"))
    return record.number(*SCORE) if thumb is None else float(thumb)


def _replies(records: Sequence[Record]) -> list[tuple[Dialogue, ...]]:
    sides = ("chosen", "rejected") if records[0].has("chosen", "rejected") else (None,)
    rows = (_with_one_reply(record, side) for record in records for side in sides)
    dialogues = dialogues_in(rows, Counter())
    return [tuple(_answered(next(dialogues), row, side) for side in sides) for row in records]


def _with_one_reply(record: Record, side: str | None) -> Record:
    """The row as a corpus would have it, with its response or one side of its preference."""
    row = {name: value for name, value in record.fields.items() if name not in _WITHHELD}
    if side:
        return Record.of(row | {"chosen": _value(record, [side])}, f"{record.where} ({side})")
    if record.has(*MESSAGES) and not record.has(*RESPONSE):
        return Record.of(row, record.where)
    context = _value(record, _CONTEXT)
    if not record.has("context", "prompt", "instruction"):
        row["context"] = context  # Beside a response, all the messages are its context.
    return Record.of(row | {"response": _value(record, RESPONSE)}, record.where)


def _value(record: Record, names: Iterable[str]) -> Any:
    with record.field(*names) as value:
        return value


def _answered(dialogue: Dialogue, record: Record, side: str | None) -> Dialogue:
    """The conversation with its last turn as the one reply, which may be empty."""
    turns, names = dialogue.turns, [side] if side else RESPONSE
    is_blank = record.has(*names) and not str(_value(record, names) or "").strip()
    if turns and (turns[-1].role != "assistant" or (is_blank and not dialogue.replies)):
        turns += (Message("assistant", ""),)  # The corpus reader leaves out an empty turn.
    if len(turns) < 2:
        raise InputError(f"{record.where}: the reply has no 'prompt' or 'context' before it")
    return replace(dialogue, turns=turns, replies=(len(turns) - 1,), columns="", unused=())


def _study(folder: Path, question: str) -> list[Feedback]:
    """A preference for each rater's answer that is no tie."""
    key = read_key(user_path(folder))
    if not key.drawn:
        raise InputError(f"{folder} is a study from raydialog 0.2, whose key lacks the responses")
    pairs = [
        tuple(Dialogue((*context, Message("assistant", text)), (len(context),)) for text in texts)
        for context, *texts in key.drawn
    ]
    raters = read_votes(key, [user_path(folder) / "answers"])[question]
    votes = (vote for votes in raters for vote in votes.items())
    return [Feedback(str(folder), pairs[context][::vote]) for context, vote in votes if vote]
