"""Settings under `policy`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    Tag,
    model_validator,
)

from raydialog.config.section import Limit, Section, Trait, Untyped


class RecurrentSettings(Section):
    """A small model that is trained from nothing."""

    kind: Literal["lstm", "hred"] = "lstm"
    width: Annotated[PositiveInt, Limit(4096)] = 128
    embedding: Annotated[PositiveInt, Limit(4096)] = 128
    dropout: Annotated[float, Trait.RLLIB_PRETRAINING] = Field(default=0.0, ge=0, lt=1)
    """Applies to the MLE term only, as rollouts must be scored as they were sampled."""
    vectors: Annotated[str | None, Trait.PREPARED] = None
    """Word vectors that the embeddings start from, named as in `reward.vectors`."""
    uniform: bool = False
    """Start with every token equally likely, and not as likely as it is in the references."""
    copying: bool = False
    """Tie the output layer to the embeddings, and let attention raise the words that it finds."""

    model: ClassVar[None] = None
    has_adapters: ClassVar[bool] = False

    @property
    def train_defaults(self) -> dict[str, Any]:
        """Nothing, as the defaults under `train` are chosen for these models."""
        return {}

    def read_from(self, source: str, base: str | None = None) -> Self:
        return self

    @property
    def embedding_scale(self) -> float:
        """The deviation of the first embeddings. As an output layer they must be smaller."""
        return 0.2 if self.copying else 1.0

    @model_validator(mode="after")
    def _can_be_tied(self) -> Self:
        if self.copying and (self.kind != "lstm" or self.uniform or self.width != self.embedding):
            raise ValueError(
                "policy.copying needs an lstm whose width equals its embedding, and not uniform"
            )
        return self


class PretrainedSettings(Section):
    """A causal or encoder-decoder language model from transformers, with its own tokeniser."""

    kind: Literal["pretrained"] = "pretrained"
    model: str = Field(min_length=1)
    """Its name on the hub, its folder or a URI. It may be a peft adapter."""
    lora: int | None = Field(default=None, gt=0, le=1024)
    """Train only LoRA adapters of this rank."""
    lora_alpha: PositiveFloat = 32.0
    lora_targets: str = Field(default="all-linear", min_length=1)
    """The layers that get adapters, by the ends of their names, with commas between."""
    adapter: str | None = None
    """The kind of peft adapter that `model` is, such as lora or ia3. It is found, and not given."""
    template: dict[str, Untyped] = {}  # noqa: RUF012 (copied)
    """Arguments of the chat template, such as `enable_thinking`."""

    dropout: ClassVar[float] = 0.0
    vectors: ClassVar[None] = None
    _source: str | None = PrivateAttr(default=None)
    _base: str | None = PrivateAttr(default=None)

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora or self.adapter)

    @property
    def train_defaults(self) -> dict[str, Any]:
        """Gentler than those for a small model that starts from nothing, which would wreck it."""
        rate = 2e-4 if self.has_adapters else 2e-5
        pair_limits = {"evaluate_pairs": 128, "test_pairs": 512}
        return {"learning_rate": rate, "max_grad_norm": 1.0, "batch_size": 8, **pair_limits}

    @property
    def source(self) -> str:
        """Where the weights are read from. Like any path, it is no part of the experiment."""
        return self._source or self.model

    @property
    def base(self) -> str | None:
        """Where the model under an adapter is, as the driver found it."""
        return self._base

    def read_from(self, source: str, base: str | None = None) -> Self:
        copy = self.model_copy()
        copy._source, copy._base = source, base
        return copy


def _kind(given: Any) -> str:
    """Infer `policy.kind` without setting it, so that it can't contradict a saved model's."""
    if not isinstance(given, dict):
        return getattr(given, "kind", "lstm")
    return str(given.get("kind", "pretrained" if {"model", "lora"} & given.keys() else "lstm"))


PolicySettings = Annotated[
    Annotated[RecurrentSettings, Tag("lstm")]
    | Annotated[RecurrentSettings, Tag("hred")]
    | Annotated[PretrainedSettings, Tag("pretrained")],
    Discriminator(_kind),
]
