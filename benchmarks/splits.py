"""Measures the leakage of splits that are made from rows without ids, on real dialogues.

    RAYDIALOG_DATA=... python -m benchmarks.splits [CORPUS:DIALOGUE_COUNT ...]

Each cell has the fraction of held-out pairs whose dialogue also has a pair in train, for rows in
order and then shuffled. An asterisk means that the verdict is withheld.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from raydialog.config.data import DataSettings
from raydialog.data.example import Dialogue
from raydialog.data.prepare import prepare
from raydialog.data.readers.layouts import dialogues_in
from raydialog.data.readers.records import Record
from raydialog.data.splitting import complete_splits
from raydialog.terminal import text_table

Row = dict[str, Any]


def cut_windows(turns: Sequence[str], length: int, step: int = 2, join: bool = False) -> list[Row]:
    """Make a row for every `step`th of `turns`, with the `length` turns before it as context."""
    contexts = {i: turns[max(i - length, 0) : i] for i in range(1, len(turns), step)}
    return [
        {"context": " ".join(context) if join else context, "response": turns[index]}
        for index, context in contexts.items()
    ]


def select_one_row(turns: Sequence[str]) -> list[Row]:
    return random.Random(turns[0]).sample(cut_windows(turns, len(turns)), 1)


LAYOUTS: dict[str, Callable[[Sequence[str]], list[Row]]] = {
    "Whole chats": lambda turns: [{"turns": turns}],
    "First exchanges only": lambda turns: cut_windows(turns[:2], 1),
    "One row for each chat, with every earlier turn": select_one_row,
    "Every earlier turn": partial(cut_windows, length=1000),
    "The last three turns": partial(cut_windows, length=3),
    "The last three turns, in one string": partial(cut_windows, length=3, join=True),
    "The last two turns": partial(cut_windows, length=2),
    "The last turn, both speakers replying": partial(cut_windows, length=1, step=1),
    "The last user turn": partial(cut_windows, length=1),
}


def get_source(dialogue: Dialogue) -> int:
    return json.loads(dialogue.columns)["source"]


def measure_leakage(rows: Sequence[Row], version: int) -> str:
    """Split `rows`, whose `source` column has their true dialogue, and format the leakage."""
    dialogues = list(dialogues_in((Record.of(row, "row") for row in rows), Counter()))
    splits = complete_splits({"train": dialogues}, version)
    training_sources = set(map(get_source, splits.dialogues["train"]))
    held_out = splits.dialogues["valid"] + splits.dialogues["test"]
    leaked_count = sum(len(d.replies) for d in held_out if get_source(d) in training_sources)
    fraction = leaked_count / sum(len(dialogue.replies) for dialogue in held_out)
    return f"{fraction:.1%}" + "*" * splits.has_ungrouped_rows


def load_chats(corpus: str) -> list[list[str]]:
    """Return the first training dialogues of `corpus`, which is written as NAME:COUNT."""
    name, _, count = corpus.rpartition(":")
    examples = prepare(DataSettings(path=name)).train.dialogues()[: int(count)]
    return [example.context for example in examples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = ["frames:600", "multiwoz:1000", "twitter:1000", "demo:560"]
    parser.add_argument("corpora", nargs="*", default=defaults)
    parser.add_argument("--split-version", type=int, choices=(1, 2), default=2)
    arguments = parser.parse_args()
    corpora = [load_chats(corpus) for corpus in arguments.corpora]
    table = [["Rows", *arguments.corpora]]
    for name, make_rows in LAYOUTS.items():
        table.append([name])
        for chats in corpora:
            rows = [row | {"source": n} for n, chat in enumerate(chats) for row in make_rows(chat)]
            orders = rows, random.Random(0).sample(rows, len(rows))
            table[-1].append(", ".join(measure_leakage(o, arguments.split_version) for o in orders))
    print(text_table(table))


if __name__ == "__main__":
    main()
