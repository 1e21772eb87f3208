"""Starting, building, saving and loading pretrained models as policies."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from raydialog import fingerprints
from raydialog.config.policies import PretrainedSettings
from raydialog.data.corpus import Corpus
from raydialog.data.tokenizers.pretrained import SubwordTokenizer
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.huggingface import quiet, weight_files
from raydialog.policies.huggingface.sizes import ModelSize
from raydialog.policies.placement import CPU, Placement

SHARD_SIZE = "2GB"
"""From a GPU, a whole shard at a time passes through the host's memory."""
if TYPE_CHECKING:
    from raydialog.policies.policy import Policy


class HuggingFaceFamily:
    """The `Family` of pretrained models. Each process reads their weights for itself."""

    reads_own_weights = True

    def __init__(self, settings: PretrainedSettings) -> None:
        self._settings = settings
        self.weights_file = f"{'adapter_' * settings.has_adapters}model.safetensors"
        self.start_key = settings.model_dump_json(exclude={"template", "lora_alpha"})

    def tokenizer(self) -> Tokenizer:
        settings = self._settings
        return SubwordTokenizer.read(settings.source, settings.template, settings.base)

    def size(self, tokenizer: Tokenizer) -> ModelSize:
        from raydialog.policies.huggingface.loading import measure

        return measure(self._settings, tokenizer)

    def first_weights(self, corpus: Corpus, vectors: Any) -> tuple[dict[str, np.ndarray], str]:
        """No weights need setting."""
        names = filter(None, [self._settings.base, self._settings.source])
        return {}, fingerprints.of_files(file for name in names for file in weight_files(name))

    def released_fingerprint(self, tokenizer: Tokenizer) -> str:
        """What a sweep of format 1 stored for this model: a hash of its weights as float32."""
        named = self.build(tokenizer).named_parameters()
        given = (value.detach().contiguous() for name, value in named if "lora_" not in name)
        return fingerprints.of_parts(value.numpy().data for value in given)[:16]

    def build(self, tokenizer: Tokenizer, seed: int = 0, placement: Placement = CPU) -> "Policy":
        from raydialog.policies.huggingface.loading import load_policy  # It takes seconds.
        from raydialog.policies.policy import seeded

        with seeded(seed):
            return load_policy(self._settings, tokenizer, placement)

    def save(self, policy: Any, folder: Path) -> None:
        """What `from_pretrained` reads: the whole model, or with LoRA only the adapters."""
        import torch

        with quiet():
            if self._settings.has_adapters:
                # Unless told, peft asks the hub whether the vocabulary has changed.
                policy.adapters.save_pretrained(folder, save_embedding_layers=False)
            else:
                # transformers would copy every weight that it saw to be a view of one vector.
                weights = {k: torch.from_dlpack(v) for k, v in policy.model.state_dict().items()}
                policy.model.save_pretrained(folder, state_dict=weights, max_shard_size=SHARD_SIZE)
            policy.model.generation_config.save_pretrained(folder)

    def load(
        self, files: Mapping[str, bytes], tokenizer: Tokenizer, placement: Placement = CPU
    ) -> "Policy":
        # A saved model's settings have its folder as their source.
        return self.build(tokenizer, placement=placement)

    def load_adapters(self, policy: Any) -> None:
        """Give a policy that has the same base these saved adapters."""
        from raydialog.policies.huggingface.loading import set_adapters

        set_adapters(policy.adapters, self._settings.source)

    def read_weights(self, files: Mapping[str, bytes]) -> dict[str, np.ndarray]:
        return {}
