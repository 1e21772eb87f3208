"""Replies to the same contexts from before and after training, to be read side by side."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydialog.analysis.conversations import get_baseline_label
from raydialog.analysis.formats import number
from raydialog.analysis.sweeps import Setting, show
from raydialog.analysis.verdict import Verdict
from raydialog.data.readers.records import Record
from raydialog.errors import InputError
from raydialog.storage import Location
from raydialog.training.trial_folder import RESPONSES, RESPONSES_BEFORE

log = logging.getLogger(__name__)

Pair = tuple[tuple[str, ...], str]  # a context's turns, and its reference


@dataclass(frozen=True)
class Source:
    """The model that some replies come from."""

    label: str
    detail: str
    file: Location
    is_best: bool = False


@dataclass(frozen=True)
class Reply:
    text: str
    score: str
    """Its reward and the reward's parts, formatted. Empty if the file stores no rewards."""


@dataclass(frozen=True)
class Sample:
    context: Sequence[str]
    roles: Sequence[str]
    """The role of each turn of `context`. Empty strings if the file stores no roles."""
    reference: Reply
    replies: Sequence[tuple[Source, Reply]]


@dataclass(frozen=True)
class _StoredResponse:
    """One line of a responses file."""

    roles: Sequence[str]
    reference: Reply
    reply: Reply


def side_by_side(verdict: Verdict, count: int = 8) -> list[Sample]:
    """Return up to `count` evenly spaced contexts, with the replies of the leading models."""
    columns = [(source, rows) for source in _sources(verdict) if (rows := _read(source.file))]
    if not columns:
        return []
    first_rows = columns[0][1]
    shared = [pair for pair in first_rows if all(pair in rows for _, rows in columns)]
    # One for each last turn, since that is all that a reader sees at first.
    shared = list({pair[0][-1:]: pair for pair in reversed(shared)}.values())[::-1]
    return [
        Sample(
            context=pair[0],
            roles=first_rows[pair].roles,
            reference=first_rows[pair].reference,
            replies=[(source, rows[pair].reply) for source, rows in columns],
        )
        for pair in shared[:: max(1, len(shared) // count)][:count]
    ]


def _sources(verdict: Verdict) -> Iterator[Source]:
    """The subject before the reward reached it, and then the leading settings, controls first."""
    leading = list(dict.fromkeys([*verdict.featured, *verdict.ranking]))[:3]
    subject = verdict.subject
    if subject and (trial := verdict.trial_of(subject)) and trial.step_before_reward is not None:
        step = 0 if subject.is_control else trial.step_before_reward
        # If training selected this very model, `_after` yields its replies.
        if step not in trial.column("step")[trial.column("best") == 1]:
            file = subject.sweep.out / trial.record.name / RESPONSES_BEFORE
            label = _add_setting(get_baseline_label(step), subject)
            yield Source(label, f"seed {show(trial.seed)}, step {step:,}", file)
    for setting in sorted(leading, key=lambda setting: not setting.is_control):
        yield from _after(verdict, setting)


def _after(verdict: Verdict, setting: Setting) -> Iterator[Source]:
    if not (trial := verdict.trial_of(setting)):
        return
    # Only the model that training chose has its replies stored, and `--by` may choose another.
    for row in np.flatnonzero(trial.column("best") == 1)[:1]:
        step = trial.column("step")[row]
        role = "After training" if step else "The starting model"
        if not setting.is_control and trial.column("sampled_tokens")[row] == 0 < step:
            role = "Chosen from pre-training"
        role = "Control" if setting in verdict.controls.values() else role
        is_best = trial is verdict.best_trial and trial.score("step") == step
        file = setting.sweep.out / trial.record.name / RESPONSES
        detail = f"seed {show(trial.seed)}, step {step:,.0f}"
        yield Source(_add_setting(role, setting), detail, file, is_best)


def _add_setting(label: str, setting: Setting) -> str:
    return f"{label}, {setting.label}" if setting.values else label


def _read(file: Location) -> dict[Pair, _StoredResponse]:
    if not file.exists():
        return {}
    try:
        return dict(_parse_line(line, file) for line in file.read().splitlines())
    except OSError, ValueError, TypeError, InputError:
        log.warning("%s is damaged, so its responses are not shown", file)
        return {}


def _parse_line(line: bytes, file: Location) -> tuple[Pair, _StoredResponse]:
    fields = json.loads(line)
    record = Record.of(fields, str(file))
    context = tuple(turn.content for turn in record.turns("context"))
    roles = list(map(str, fields.get("roles") or ()))
    reference = Reply(record.text("reference"), _format_score(fields, "reference_reward", {}))
    score = _format_score(fields, "reward", dict(fields.get("parts") or {}))
    return (context, reference.text), _StoredResponse(
        roles if len(roles) == len(context) else [""] * len(context),
        reference,
        Reply(record.text("response"), score),
    )


def _format_score(fields: Mapping[str, Any], key: str, parts: Mapping[str, Any]) -> str:
    """Format `fields[key]` as "reward 1.500 (brief 0.500, polite 1.000)"; "" if it is absent."""

    def format_value(value: Any) -> str:
        return "unscored" if value is None or math.isnan(value) else number(value, 3)

    if key not in fields:
        return ""
    breakdown = ", ".join(f"{name} {format_value(value)}" for name, value in parts.items())
    total = f"reward {format_value(fields[key])}"
    return f"{total} ({breakdown})" if len(parts) > 1 else total
