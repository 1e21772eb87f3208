"""Splits for a corpus that lacks them: by conversation, decided by a hash of its text."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from raydialog.data.example import SPLITS, Dialogue
from raydialog.data.fragments import has_fragments
from raydialog.data.grouping import Grouping
from raydialog.data.linking import find_conversations, group_whole_dialogues, plain
from raydialog.errors import InputError

HELD_OUT = 0.1
"""The share of conversations in each split that has to be made."""


class Splits(NamedTuple):
    dialogues: dict[str, list[Dialogue]]
    """By split name. The dialogues of one conversation have the same `group`."""
    notices: list[str]
    has_ungrouped_rows: bool = False
    """Whether the test split was made from fragments that could not be regrouped."""


def complete_splits(given: Mapping[str, list[Dialogue]], version: int) -> Splits:
    """Take the splits that `given` lacks from its `train`, by `data.split_version=version`."""
    for name, dialogues in given.items():
        if not dialogues:
            part = f" in the {name} split" if len(given) > 1 else ""
            raise InputError(f"no reply to a context was found{part}")
    if len(given) == 1:
        given = {"train": next(iter(given.values()))}
    if "train" not in given:
        raise InputError(f"there is no train split, only {' and '.join(given)}")
    groupings = {name: Grouping.from_dialogues(given[name]) for name in given if version > 1}
    labels = {
        name: groupings[name].labels if groupings else find_conversations(dialogues)
        for name, dialogues in given.items()
    }
    splits = {
        name: [replace(d, group=str(label)) for d, label in zip(given[name], found, strict=True)]
        for name, found in labels.items()
    }
    missing = [name for name in SPLITS if name not in splits]
    if not missing:
        return Splits(splits, [])
    dialogues = given["train"]
    if groupings:
        keys = groupings["train"].compute_split_keys()
        draws = [_convert_to_fraction(keys[label]) for label in labels["train"]]
    else:
        draws = _compute_version_1_draws(dialogues, labels["train"])
    ranked = sorted(set(draws))
    if len(ranked) <= len(missing):
        raise InputError(
            f"making a {' and a '.join(missing)} split takes at least {len(missing) + 1} "
            f"different dialogues, and there are only {len(ranked)}"
        )
    chosen: dict[float, str] = {}
    for number, name in enumerate(missing, 1):
        # A small corpus bends the shares, so that no split is empty.
        stop = max(sum(draw < number * HELD_OUT for draw in ranked), len(chosen) + 1)
        stop = min(stop, len(ranked) - 1 - len(missing) + number)
        chosen |= dict.fromkeys(ranked[len(chosen) : stop], name)
    grouped = splits["train"]
    splits |= {name: [] for name in ("train", *missing)}
    for dialogue, draw in zip(grouped, draws, strict=True):
        splits[chosen.get(draw, "train")].append(dialogue)
    held = f"{len(chosen):,} of {len(ranked):,} dialogues"
    notices = [f"held out {held} as the {' and '.join(missing)} split"]
    has_ungrouped_rows = "test" in missing and has_fragments(dialogues, labels["train"])
    if has_ungrouped_rows:
        notices.append(
            "the rows are fragments of conversations that their text can't regroup, so the test "
            "split shares conversations with train and there will be no verdict; "
            "add a dialogue_id to each row, or supply train, valid and test files"
        )
    elif _mostly_without_history(dialogues, labels["train"]):
        notices.append(
            "most rows have no id and may lack earlier turns, and their text links them into "
            f"{len(ranked):,} conversations; if they come from fewer, add a dialogue_id, "
            "or a conversation may end up in several splits"
        )
    return Splits(splits, notices, has_ungrouped_rows)


def _compute_version_1_draws(dialogues: Sequence[Dialogue], labels: Sequence[int]) -> list[float]:
    """Return a number in [0, 1) for each dialogue, from all the text of its conversation."""
    if any(len(dialogue.replies) > 1 for dialogue in dialogues):
        labels = group_whole_dialogues(dialogues)
    conversations = defaultdict(set)
    for dialogue, label in zip(dialogues, labels, strict=True):
        conversations[label].add(plain(dialogue.turns))
    draws = {
        label: _convert_to_fraction(hashlib.sha256("\n".join(sorted(rows)).encode()).digest())
        for label, rows in conversations.items()
    }
    return [draws[label] for label in labels]


def _convert_to_fraction(digest: bytes) -> float:
    return int.from_bytes(digest[:6]) / 2**48


def _mostly_without_history(dialogues: Sequence[Dialogue], labels: Sequence[int]) -> bool:
    """Whether most rows are excerpts that neither an id nor a growing context links for certain."""
    contexts = defaultdict(list)
    for dialogue, label in zip(dialogues, labels, strict=True):
        if dialogue.excerpt and not dialogue.group:
            contexts[label].append(plain(dialogue.turns[:-1]).rstrip())
    # If the last in alphabetical order continues the first, so do all those between.
    unsure = (
        len(rows)
        for rows in contexts.values()
        if max(rows) == min(rows) or not max(rows).startswith(min(rows))
    )
    return sum(unsure) > len(dialogues) / 2
