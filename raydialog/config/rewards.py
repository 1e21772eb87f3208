"""Settings under `reward`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

from raydialog.config.section import KeyVariable, Section, Trait, Url

SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Weighted(Section):
    weight: float = 1.0
    on_error: Annotated[Literal["minimum", "skip"], Trait.RESUMABLE] = "minimum"
    """In training, a response that this part fails on gets its group's minimum, or is skipped."""
    runs_a_model: ClassVar[bool] = False
    """Whether preparing it may need torch."""

    @property
    def needs_reference(self) -> bool:
        return False


class Comparing(Weighted):
    """A reward that compares the response with the reference."""

    @property
    def needs_reference(self) -> bool:
        return True


class SemanticSettings(Comparing):
    """Minus the L2 distance between the mean word vectors of the response and the reference."""

    runs_a_model = True
    kind: Literal["semantic"] = "semantic"
    vectors: str = Field(default="google-bert/bert-base-uncased", min_length=1)
    """A Hugging Face encoder, a GloVe or fastText file, or the name `glove` or `fasttext`."""


class ContextualSettings(Comparing):
    """The cosine between an encoder's vectors for the whole response and the whole reference."""

    runs_a_model = True
    kind: Literal["contextual"] = "contextual"
    encoder: str = Field(SENTENCE_ENCODER, min_length=1)


class AdemSettings(Comparing):
    """The rating that a fitted ADEM predicts."""

    runs_a_model = True
    kind: Literal["adem"] = "adem"
    path: Annotated[str, Trait.RESUMABLE] = Field(min_length=1)
    """A folder written by `raydialog adem fit`."""
    max_disagreement: NonNegativeFloat | None = None
    """The ensemble's spread above which a score is not trusted: by default, the fit's own."""


class FunctionSettings(Weighted):
    """Your own function, in a file or a module."""

    kind: Literal["function"] = "function"
    function: str = Field(min_length=1)
    """`file.py:function` or `module:function`."""
    timeout: Annotated[float, Trait.RESUMABLE] = Field(60.0, gt=0, le=86_400)


class CallableSettings(Weighted):
    """One of the `rewards` that were passed from Python, which has its part's name."""

    kind: Literal["callable"] = "callable"
    timeout: Annotated[float, Trait.RESUMABLE] = Field(60.0, gt=0, le=86_400)


class ClassifierSettings(Weighted):
    """A sequence classifier's probability for one label."""

    runs_a_model = True
    kind: Literal["classifier"] = "classifier"
    model: str = Field(min_length=1)
    label: str | None = None
    """The label to reward, for a model that has several."""
    pair_with: Literal["nothing", "context", "reference"] = "nothing"
    """What the model reads before the response."""

    @property
    def needs_reference(self) -> bool:
        return self.pair_with == "reference"


class RewardModelSettings(Weighted):
    """A reward model's raw score of the conversation, through its chat template if it has one."""

    runs_a_model = True
    kind: Literal["reward_model"] = "reward_model"
    model: str = Field(min_length=1)


class JudgeSettings(Weighted):
    """The score from 0 to 10 that a model behind an OpenAI-compatible endpoint gives."""

    kind: Literal["judge"] = "judge"
    url: Annotated[Url, Trait.RESUMABLE]
    api_key_env: Annotated[KeyVariable | None, Trait.RESUMABLE] = None
    """The variable that holds the key. By default only OpenAI's host gets one: OPENAI_API_KEY."""
    model: str = Field(min_length=1)
    rubric: str = Field(min_length=1)
    timeout: Annotated[float, Trait.RESUMABLE] = Field(60.0, gt=0, le=86_400)
    concurrency: Annotated[int, Trait.RESUMABLE] = Field(8, ge=1, le=1024)


class OverlapSettings(Comparing):
    """The F1 of the words that the response shares with the reference."""

    kind: Literal["overlap"] = "overlap"
    order: int = Field(1, ge=1, le=4)
    """Count runs of this many words."""


class LengthSettings(Weighted):
    """The shorter over the longer of the response's length and the target."""

    kind: Literal["length"] = "length"
    target: PositiveInt | None = None
    """The length to aim for, in words: by default, that of the reference."""

    @property
    def needs_reference(self) -> bool:
        return self.target is None


class RepetitionSettings(Weighted):
    """Minus the share of the response's bigrams that repeat."""

    kind: Literal["repetition"] = "repetition"


class DiversitySettings(Weighted):
    """How rare the response's words are in the corpus."""

    kind: Literal["diversity"] = "diversity"


class SpecificitySettings(Comparing):
    """How much rarer the response's bigrams are than those of the average training reply."""

    kind: Literal["specificity"] = "specificity"


class ToySettings(Weighted):
    """How often the response has the toy corpora's target word, up to the context's length."""

    kind: Literal["toy"] = "toy"


def _semantic_by_default(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {"kind": "function" if "function" in value else "semantic", **value}


_AnyPart = (
    SemanticSettings
    | ContextualSettings
    | AdemSettings
    | FunctionSettings
    | CallableSettings
    | ClassifierSettings
    | RewardModelSettings
    | JudgeSettings
    | OverlapSettings
    | LengthSettings
    | RepetitionSettings
    | DiversitySettings
    | SpecificitySettings
    | ToySettings
)
PartSettings = Annotated[
    _AnyPart, Field(discriminator="kind"), BeforeValidator(_semantic_by_default)
]


NamedParts = dict[Annotated[str, Field(pattern=r"^[\w-]+$")], PartSettings]


class SumSettings(Section):
    """Several rewards, each multiplied by its `weight` and logged under its name."""

    kind: Literal["sum"] = "sum"
    parts: NamedParts = Field(min_length=1)


class NoRewardSettings(Section):
    """Only the partner's rewards count."""

    kind: Literal["none"] = "none"


RewardSettings = Annotated[
    _AnyPart | SumSettings | NoRewardSettings,
    Field(discriminator="kind"),
    BeforeValidator(_semantic_by_default),
]


def parts_of(settings: RewardSettings) -> dict[str, PartSettings]:
    """The parts of a reward by name. One that is no sum is its own part, named for its kind."""
    if settings.kind == "none":
        return {}
    return settings.parts if settings.kind == "sum" else {settings.kind: settings}
