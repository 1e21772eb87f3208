"""A fitted ADEM as it is stored: a folder with one JSON file and one of weights."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load, save

from raydialog import fingerprints
from raydialog.config.section import Section
from raydialog.errors import InputError
from raydialog.storage import replacing

DESCRIPTION, WEIGHTS = "adem.json", "adem.safetensors"


class Recipe(Section):
    """How to fit. The defaults are the defences; `plain` is the paper's way."""

    encoder: str
    scale: tuple[float, float] = (1, 5)
    scorer: Literal["network", "bilinear"] = "network"
    members: PositiveInt = 4
    hardened: bool = True
    """Whether it also learns from corrupted replies, whose labels are synthetic."""
    seed: int = 0

    def plain(self) -> "Recipe":
        return self.model_copy(update={"scorer": "bilinear", "members": 1, "hardened": False})


class _Description(Section):
    format: Literal[1]
    recipe: Recipe
    max_disagreement: NonNegativeFloat
    weights: str


@dataclass(frozen=True)
class Fitted:
    recipe: Recipe
    max_disagreement: float
    arrays: dict[str, np.ndarray]
    """The members' weights, and under `probe` the vectors by which to recognise the encoder."""

    @property
    def fingerprint(self) -> str:
        digest = fingerprints.of_bytes(save(self.arrays))
        return fingerprints.of_texts(digest, repr((self.recipe.scale, self.max_disagreement)))

    def save(self, folder: Path) -> None:
        check_writable(folder)
        content = save(self.arrays)
        description = _Description(
            format=1,
            recipe=self.recipe,
            max_disagreement=self.max_disagreement,
            weights=fingerprints.of_bytes(content),
        )
        try:
            with replacing(folder / DESCRIPTION) as first, replacing(folder / WEIGHTS) as second:
                first.write_text(description.model_dump_json(indent=2), encoding="utf-8")
                second.write_bytes(content)
        except OSError as error:
            raise InputError(f"can't write to {folder}: {error.strerror}") from error

    @classmethod
    def load(cls, folder: Path) -> "Fitted":
        try:
            text = (folder / DESCRIPTION).read_text(encoding="utf-8-sig")
            description = _Description.model_validate_json(text)
            content = (folder / WEIGHTS).read_bytes()
            arrays = load(content)
        except OSError as error:
            raise InputError(
                f"{folder} is not a fitted ADEM ({Path(error.filename).name}: {error.strerror}); "
                "make one with `raydialog adem fit`"
            ) from error
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            raise InputError(f"{folder / DESCRIPTION}: {key} {problem['msg']}") from error
        except (UnicodeDecodeError, SafetensorError) as error:
            raise InputError(f"{folder} is damaged: {error}") from error
        if fingerprints.of_bytes(content) != description.weights:
            raise InputError(f"{folder}: {WEIGHTS} is not the one that {DESCRIPTION} describes")
        return cls(description.recipe, description.max_disagreement, arrays)


def check_writable(folder: Path) -> None:
    """Refuse a folder where a fit would replace a file or can't be written. Create nothing."""
    for name in DESCRIPTION, WEIGHTS:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists already: fit to another --out, or remove it")
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"can't write to {folder}: {error.strerror}") from error
