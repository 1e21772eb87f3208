"""How large a pretrained model is, and the activations that it keeps. This needs no torch."""

from dataclasses import dataclass
from typing import Any


def activation_room(device: str, capacity: float) -> float:
    """Past so many bytes, a pass keeps only each block's input. `capacity` is a GPU's memory."""
    return 2e9 if device == "cpu" else capacity / 8


@dataclass(frozen=True)
class ModelSize:
    """The numbers that a model's memory depends on."""

    trained: int
    frozen: int
    layers: int
    width: int
    cache_width: int
    """The width of one layer's keys and values together."""
    vocabulary: int

    @classmethod
    def of(cls, model: Any) -> "ModelSize":
        parameters, config = list(model.parameters()), model.config.get_text_config()
        trained = sum(each.numel() for each in parameters if each.requires_grad)
        frozen = sum(each.numel() for each in parameters) - trained
        vocabulary, width = model.get_input_embeddings().weight.shape
        heads = getattr(config, "num_attention_heads", 1)
        head_width = getattr(config, "head_dim", None) or width // heads
        cache_width = 2 * head_width * (getattr(config, "num_key_value_heads", None) or heads)
        return cls(trained, frozen, max(len(blocks_of(model)), 1), width, cache_width, vocabulary)

    def activation_bytes(self, tokens: int, itemsize: int) -> float:
        """About what a pass keeps for its backward pass, going by Llama's and GPT-2's blocks."""
        return tokens * self.layers * self.width * (20 + 20 * itemsize)

    @property
    def product_bytes(self) -> int:
        """About what the linear layers' outputs take for one token, in float32."""
        return self.layers * self.width * 40

    @property
    def reused_tokens(self) -> int:
        """For how many tokens the sampler keeps those for the learner."""
        return int(activation_room("cpu", 0) / 2 / self.product_bytes)


def blocks_of(model: Any) -> list[Any]:
    """A model's repeated layers, as transformers marks them."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
