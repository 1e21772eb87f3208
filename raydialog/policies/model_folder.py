"""A model's folder: JSON and safetensors that open on any machine, and run no code."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import safetensors

from raydialog import fingerprints
from raydialog.config.card import CARD, Card, read_card
from raydialog.data.tokenizers.tokenizer import Tokenizer, load_tokenizer
from raydialog.data.trained_on import TrainedOn
from raydialog.errors import InputError
from raydialog.huggingface import SUFFIXES, is_weights
from raydialog.policies.families import Weights, family_of
from raydialog.policies.placement import CPU, Placement
from raydialog.storage import Location

# Scorers import this module, and start faster without torch.
if TYPE_CHECKING:
    from raydialog.policies.policy import Policy

TRAINED_ON = "trained_on.hashes"


@dataclass(frozen=True)
class ModelFolder:
    """The files of a saved model. All but a pretrained model's weights are held in memory."""

    location: Location
    card: Card
    files: Mapping[str, bytes]
    large_files: tuple[str, ...]
    """The names of those that are not."""
    fingerprint: str
    """Of the weights."""

    @classmethod
    @contextmanager
    def of(
        cls, near: Location, card: Card, policy: "Policy", others: Mapping[str, bytes]
    ) -> Iterator["ModelFolder"]:
        """A folder to `write`, with the policy's own files and these others."""
        with near.scratch() as scratch:
            family_of(card.policy).save(policy, scratch)
            saved = cls._found(Location.of(scratch), card)
            files = {**others, **saved.files}
            contents = {"weights": saved.fingerprint, "files": sorted([*files, *saved.large_files])}
            yield replace(saved, card=card.model_copy(update=contents), files=files)

    @classmethod
    def read(cls, folder: str | os.PathLike[str] | Location) -> "ModelFolder":
        location = Location.of(folder)
        card = read_card(location)
        try:
            found = cls._found(location, card)
        except OSError as error:
            raise InputError(f"{location} can't be read: {error}") from None
        files = found.files
        damaged = [name for name in card.files if name not in (*files, *found.large_files)]
        damaged += [n for n in card.files if n.endswith(".json") and not _is_json(files.get(n))]
        weights = location / family_of(card.policy).weights_file
        if not (card.weights == found.fingerprint if card.weights else _opens(weights)):
            damaged.append(weights.name if len(found.large_files) < 2 else "model-*.safetensors")
        if damaged:
            raise InputError(f"{location / damaged[0]} is missing or damaged")
        return found

    @classmethod
    def _found(cls, location: Location, card: Card) -> "ModelFolder":
        family, ours = family_of(card.policy), (*SUFFIXES, TRAINED_ON)
        names = [name for name in location.names() if name.endswith(ours) and name != CARD]
        weights = [name for name in names if is_weights(name) and name in (card.files or names)]
        large = tuple(filter(is_weights, names)) if family.reads_own_weights else ()
        files = {name: (location / name).read() for name in names if name not in large}
        fingerprint = fingerprints.of_files(location / name for name in weights)
        return cls(location, card, files, large, fingerprint)

    def write(self, location: Location) -> None:
        """Write the files and then the card, so that a folder cut short is seen to be damaged."""
        for name, content in self.files.items():
            (location / name).write(content)
        for name in self.large_files:
            (self.location / name).copy_to(location / name)
        for name in set(filter(is_weights, location.names())) - {*self.files, *self.large_files}:
            (location / name).delete()  # transformers would prefer a whole file to newer shards.
        (location / CARD).write(self.card.model_dump_json(indent=1).encode())

    def trained_on(self) -> TrainedOn | None:
        """The record of its training conversations, which a model of format 1 lacks."""
        try:
            return TrainedOn.from_bytes(self.files[TRAINED_ON]) if self.card.files else None
        except ValueError:
            raise InputError(f"{self.location / TRAINED_ON} is missing or damaged") from None

    def tokenizer(self) -> Tokenizer:
        try:
            return load_tokenizer(self.files)
        except InputError as error:
            raise InputError(f"{self.location}: {error}") from None

    def policy(self, tokenizer: Tokenizer, placement: Placement = CPU) -> "Policy":
        return family_of(self.card.policy).load(self.files, tokenizer, placement)

    def weights(self) -> Weights:
        return family_of(self.card.policy).read_weights(self.files)


def _is_json(content: bytes | None) -> bool:
    try:
        json.loads(content or b"")
    except ValueError:
        return False
    return True


def _opens(weights: Location) -> bool:
    """Whether the weights can be parsed: all that can be checked of format 1."""
    try:
        safetensors.deserialize(weights.read())
    except OSError, safetensors.SafetensorError:
        return False
    return True
