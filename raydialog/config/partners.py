"""Settings under `partner`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from raydialog.config.section import KeyVariable, Limit, Section, Trait, Url

_SIMULATED = ("instructions", "end", "temperature", "max_tokens")
_NEEDS = {"function": ("function",), "model": ("model",), "endpoint": ("url", "model")}
_READS = {
    "function": ("function", "timeout"),
    "callable": ("timeout",),
    "model": ("model", *_SIMULATED),
    "endpoint": ("url", "api_key_env", "model", "timeout", "concurrency", *_SIMULATED),
    "negotiation": ("seed", "architecture", "epochs", "temperature"),
    "traveller": (),
}


class PartnerSettings(Section):
    """One partner. Each kind reads only some of the fields."""

    kind: Literal["function", "callable", "model", "endpoint", "negotiation", "traveller"]
    function: str | None = None
    """`file.py:function` or `module:function`."""
    model: str | None = None
    """A model's folder or Hugging Face name, or its name at the endpoint."""
    url: Annotated[Url | None, Trait.RESUMABLE] = None
    api_key_env: Annotated[KeyVariable | None, Trait.RESUMABLE] = None
    """The variable that holds the key. By default only OpenAI's host gets one: OPENAI_API_KEY."""
    instructions: str | None = None
    """Its own system prompt, in which `{column}` stands for the row's value."""
    end: str = Field(default="[END]", min_length=1)
    """What it writes to end the conversation."""
    temperature: NonNegativeFloat = 1.0
    max_tokens: Annotated[PositiveInt, Limit(32_768)] = 128
    timeout: Annotated[float, Trait.RESUMABLE] = Field(default=60.0, gt=0, le=86_400)
    concurrency: Annotated[PositiveInt, Trait.RESUMABLE, Limit(1024)] = 8
    seed: NonNegativeInt = 0
    """With the next two, what a negotiation partner is trained from the corpus with."""
    architecture: Literal["lstm", "hred"] = "lstm"
    epochs: PositiveInt = 10

    @property
    def unread(self) -> list[str]:
        return [n for n in PartnerSettings.model_fields if n not in ("kind", *_READS[self.kind])]

    @model_validator(mode="before")
    @classmethod
    def _kind_from_its_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "kind" in given:
            return given
        kinds = {"function": "function", "url": "endpoint", "model": "model"}
        found = [kind for field, kind in kinds.items() if field in given]
        return given | {"kind": found[0]} if found else given

    @model_validator(mode="after")
    def _has_what_it_needs(self) -> Self:
        for name in _NEEDS.get(self.kind, ()):
            if not getattr(self, name):
                raise ValueError(f"a partner of the kind {self.kind} needs its {name} to be set")
        return self


class TrainingPartnerSettings(PartnerSettings):
    """The partner that the policy is trained with, and the conversations that they have."""

    max_turns: Annotated[PositiveInt, Limit(1000)] = 8
    """The most replies that the policy gives in one conversation."""
    held_out: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], PartnerSettings] = {}  # noqa: RUF012
    """Partners that the policy is evaluated against, and never trained with."""
    starts_policy: bool = False
    """Start the policy from the negotiation partner's own weights."""

    def by_key(self) -> dict[str, PartnerSettings]:
        """This partner and the held-out ones, by the dotted key of their settings."""
        others = {f"partner.held_out.{name}": each for name, each in self.held_out.items()}
        return {"partner": self, **others}
