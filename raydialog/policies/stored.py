"""A model that can be used as it is: one of our folders, or anyone's Hugging Face model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raydialog import fingerprints
from raydialog.config.card import Card, is_foreign
from raydialog.config.policies import PretrainedSettings
from raydialog.config.resolve import Resolver
from raydialog.config.settings import Settings
from raydialog.data.cuts import check_lengths
from raydialog.data.example import Message, Tools
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.policies.families import family_of
from raydialog.policies.model_folder import ModelFolder
from raydialog.policies.placement import Placement, choose_device
from raydialog.storage import Location

if TYPE_CHECKING:
    from raydialog.policies.decoding import Decoding
    from raydialog.policies.policy import Policy


@dataclass(frozen=True)
class StoredModel:
    """A model that has been found, whose policy is yet to be loaded. It can be pickled."""

    card: Card
    tokenizer: Tokenizer
    folder: ModelFolder | None
    """None for a model that we didn't save."""

    @classmethod
    def find(cls, where: str | os.PathLike[str] | Location) -> "StoredModel":
        name = str(where) if isinstance(where, Location) else os.fspath(where)
        if not is_foreign(name):
            folder = ModelFolder.read(where)
            return cls(folder.card, folder.tokenizer(), folder)
        settings = Resolver()(Settings(policy=PretrainedSettings(model=name)))
        tokenizer = family_of(settings.policy).tokenizer()
        assert tokenizer
        data = tokenizer.within_window(settings.data)
        card = Card(policy=settings.policy, data=data, synthetic=False, knows_its_training=True)
        return cls(card, tokenizer, None)

    @property
    def fingerprint(self) -> str:
        name = self.card.policy.model
        return self.folder.fingerprint if self.folder else fingerprints.of_model(name or "")

    def policy(self, device: str = "cpu") -> "Policy":
        """In float32, except for a pretrained model on a GPU, which may only fit in bf16."""
        is_large = self.card.policy.model and choose_device(device).type == "cuda"
        placement = Placement(device, "auto" if is_large else "float32", "inference")
        if self.folder:
            return self.folder.policy(self.tokenizer, placement)
        return family_of(self.card.policy).build(self.tokenizer, placement=placement)

    def write(
        self,
        policy: "Policy",
        contexts: Sequence[Sequence[Message]],
        tools: Sequence[Tools],
        how: "Decoding",
        most_tokens: int | None = None,
    ) -> list[str]:
        """`how.count` replies to each context in turn, within the limits that it was saved with."""
        import torch

        data, tokenizer = self.card.data, self.tokenizer
        limit = min(data.max_response, most_tokens or data.max_response)
        prompts = tokenizer.encode_contexts(contexts, data.max_context, tools)
        # Instructions and a last turn that are longer than in training may use the whole window.
        if room := tokenizer.room(limit):
            check_lengths(prompts, contexts, room, room)
        with torch.inference_mode():
            return tokenizer.decode(policy.generate(policy.encode(prompts), limit, how).responses)
