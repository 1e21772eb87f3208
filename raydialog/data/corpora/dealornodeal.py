"""The corpus of Deal or No Deal (Lewis et al. 2017), in which two people divide some items."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from raydialog.data.example import Dialogue, Message
from raydialog.data.readers.records import open_text, reading
from raydialog.data.readers.sources import Parts, Source
from raydialog.data.readers.turns import to_json
from raydialog.errors import InputError

NAME = "dealornodeal"
ITEMS = ("book", "hat", "ball")
END_OF_TALK = "end-of-talk"
"""The corpus's `<selection>`, as one word."""
_FILES = {"train": "train.txt", "valid": "val.txt", "test": "test.txt"}
_ROW = re.compile(
    r"<input>((?: \d+){6}) </input> <dialogue> (.*) </dialogue> <output> (.*) </output> "
    r"<partner_input>((?: \d+){6}) </partner_input>"
)


def instructions(counts: Sequence[int], values: Sequence[int]) -> Message:
    """What one side knows. Each number is part of a word that says what it is a number of."""
    said = zip(ITEMS, counts, values, strict=True)
    return Message(
        "system", " ".join(f"{i}s-{count} {i}-value-{value}" for i, count, value in said)
    )


def dealornodeal_source(folder: Path) -> Source:
    files = {}
    for split, name in _FILES.items():
        found = [path for path in (folder / name, folder / f"{name}.gz") if path.is_file()]
        if not found:
            raise InputError(
                f"{folder} has no {name}: run `raydialog fetch {NAME} --accept-licence`"
            )
        files[split] = found[0]

    def read(skipped: Counter[str]) -> Parts:
        return {split: _dialogues(path) for split, path in files.items()}

    return Source(NAME, read, tuple(files.values()))


def _dialogues(path: Path) -> Iterator[Dialogue]:
    """A row is one side's view. The other side's values are a column, which no policy reads."""
    with reading(path), open_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            if not (row := _ROW.fullmatch(line.strip())):
                raise InputError(f"{path}, line {number}: not in the layout of Deal or No Deal")
            own, other = (list(map(int, row[group].split())) for group in (1, 4))
            counts, values, partner_values = own[::2], own[1::2], other[1::2]
            turns = [instructions(counts, values)]
            for turn in row[2].split("<eos>"):
                speaker, _, text = turn.strip().partition(":")
                if text := text.strip().replace("<selection>", END_OF_TALK):
                    turns.append(Message("assistant" if speaker == "YOU" else "user", text))
            # The outcome is what this side takes of each item, or why there was no deal.
            outcome = list(map(int, re.findall(r"=(\d+)", row[3])))[:3] or row[3].split()[0][1:-1]
            columns = {"counts": counts, "values": values, "partner_values": partner_values}
            yield Dialogue(
                tuple(turns),
                tuple(place for place, turn in enumerate(turns) if turn.role == "assistant"),
                group=repr((counts, sorted([values, partner_values]))),
                columns=to_json(columns | {"outcome": outcome}),
            )
