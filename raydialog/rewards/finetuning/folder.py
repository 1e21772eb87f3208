"""A fit's settings, and its folder: a record of the fit, a checkpoint, and at last the model."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import ConfigDict, Field, PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open

from raydialog import fingerprints
from raydialog.config.section import Section
from raydialog.errors import InputError
from raydialog.rewards.feedback.agreement import HeldOut
from raydialog.rewards.feedback.reading import Feedback
from raydialog.storage import Location, reason

RECORD, CHECKPOINT = "fit.json", "checkpoint.safetensors"
_FORMAT_1_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


class Recipe(Section):
    """How to fit."""

    model: str = "cross-encoder/ms-marco-MiniLM-L6-v2"
    epochs: PositiveInt = 2
    learning_rate: float | None = Field(None, gt=0)
    """By default it is lower the wider the model is."""
    batch_size: PositiveInt = 8
    """Contexts in a step, each with all its replies."""
    max_length: PositiveInt = 512
    hardened: bool = True
    """Whether it also learns from corrupted replies, whose labels are synthetic."""
    seed: int = 0


class FitRecord(Section):
    """What a fit was given and, once it is finished, what it found."""

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")

    format: Literal[1, 2] = 2
    recipe: Recipe
    feedback: str
    """A fingerprint of the rows."""
    held_out: HeldOut | None = None
    files: list[str] = []  # noqa: RUF012 (copied)
    """The names of the finished model's files. Format 1 has none."""

    @classmethod
    def of(cls, recipe: Recipe, rows: Sequence[Feedback]) -> "FitRecord":
        files = {file: place for place, file in enumerate(dict.fromkeys(row.file for row in rows))}
        contents = (repr((files[row.file], row.replies, row.rating)) for row in rows)
        return cls(recipe=recipe, feedback=fingerprints.of_texts(*contents))

    def write(self, folder: Path) -> None:
        Location.of(folder / RECORD).write(self.model_dump_json(indent=2).encode())


def earlier_result(folder: Path, wanted: FitRecord) -> HeldOut | None:
    """The result of this same fit, if it is finished. A folder with anything else is refused."""
    if not (folder / RECORD).exists():
        if any(folder.glob("[!.]*")):
            raise InputError(f"{folder} is not empty, and holds no fit: give another --out")
        return None
    try:
        found = FitRecord.model_validate_json((folder / RECORD).read_bytes())
    except ValidationError:
        raise InputError(f"{folder / RECORD} is no record of a fit: give another --out") from None
    others = [f"{key}={was}" for key, was in found.recipe if was != getattr(wanted.recipe, key)]
    if others := others + ["other rows"] * (found.feedback != wanted.feedback):
        raise InputError(
            f"{folder} holds a fit with {', '.join(others)}: give another --out, or remove it"
        )
    if found.held_out:
        for name in found.files or _FORMAT_1_FILES:
            if not _is_intact(folder / name):
                raise InputError(
                    f"{folder / name} is missing or damaged: restore it, or remove {folder} or "
                    "give another --out to fit again"
                )
    return found.held_out


def _is_intact(file: Path) -> bool:
    """Whether `file` exists, is not empty, and is not truncated as far as its format can show."""
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            safe_open(file, "numpy")
        return file.stat().st_size > 0
    except OSError, ValueError, SafetensorError:
        return False


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder, and be the only fit that writes to it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock", blocking=False):
            Location.of(folder).clear_partial_files()
            yield
    except Timeout:
        raise InputError(f"another fit is running in {folder}") from None
    except OSError as error:
        raise InputError(f"can't write to {folder}: {reason(error)}") from error
