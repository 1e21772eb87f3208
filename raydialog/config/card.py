"""A saved model's `raydialog.json`, which has the settings that the model was made with."""

import json
import os

from pydantic import BaseModel

from raydialog.config.data import DataSettings
from raydialog.config.policies import PolicySettings
from raydialog.errors import InputError
from raydialog.huggingface import ADAPTER, base_of, read_json
from raydialog.storage import Location, user_path

FORMAT = 3
CARD = "raydialog.json"


class Card(BaseModel):
    """What a model's folder says about itself."""

    format: int = FORMAT
    policy: PolicySettings
    data: DataSettings
    synthetic: bool
    """Whether it learned from a synthetic corpus."""
    # Format 1 has none of these.
    step: int | None = None
    weights: str | None = None
    """The fingerprint of its weights."""
    files: list[str] = []
    knows_its_training: bool = False
    """Whether its record of conversations is whole, with those of the models that it came from."""


def is_foreign(name: str) -> bool:
    """Whether this is a Hugging Face model or adapter that we didn't save."""
    if "://" in name or os.path.exists(user_path(name)):  # noqa: PTH110 (never raises)
        # Only we write a vocabulary.json, so a folder of ours that lost its card is still known.
        if any((Location.of(name) / file).exists() for file in (CARD, "vocabulary.json")):
            return False
    elif name.startswith(".") or name.count("/") > 1:
        return False
    return any(read_json(name, file) is not None for file in ("config.json", ADAPTER))


def read_card(folder: Location) -> Card:
    try:
        if not (folder / CARD).exists():
            problem = f"it has no {CARD}" if folder.exists() else "it doesn't exist"
            if (folder / "sweep.json").exists():
                problem = "a sweep's models are in its TRIAL/model folders"
            raise InputError(f"{folder} is not a model's folder: {problem}")
        content = json.loads((folder / CARD).read())
        if content["format"] > FORMAT:
            raise InputError(f"{folder} has format {content['format']}: upgrade raydialog")
        card = Card.model_validate(content)
        if content["format"] < 3:  # Those formats predate `data.split_version`.
            card.data = card.data.model_copy(update={"split_version": 1})
        base = base_of(str(folder)) if card.policy.has_adapters else None
        card.policy = card.policy.read_from(str(folder), base)
        return card
    except OSError as error:
        raise InputError(f"{folder} can't be read: {error}") from None
    except ValueError, KeyError, TypeError:
        raise InputError(f"{folder / CARD} is damaged") from None
