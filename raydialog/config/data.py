"""Settings under `data`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from raydialog.config.section import Limit, Section, Trait

NAMED_CORPORA = (
    *("demo", "multiwoz", "frames", "multiwoz-2.0", "multiwoz-2.1", "multiwoz-2.2", "twitter"),
    "dealornodeal",
    *("toy-20-ideal", "toy-20-random", "toy-5000-ideal", "toy-5000-random"),
)
HUB_PREFIX = "hf:"


class ColumnSettings(Section):
    """Which column holds each part of a conversation, where its name is not a usual one."""

    messages: str | None = None
    context: str | None = None
    response: str | None = None
    system: str | None = None
    speaker: str | None = None
    text: str | None = None
    dialogue_id: str | None = None


class DataSettings(Section):
    path: Annotated[str, Trait.RESUMABLE] = "demo"
    """A named corpus, a file, a folder of splits or a hub data set."""
    columns: ColumnSettings = ColumnSettings()
    tokens: Literal["words", "bpe"] = "words"
    vocabulary: Annotated[PositiveInt | None, Limit(1_000_000_000)] = None
    """The most tokens to keep: by default 50,000 words, or 5,000 for BPE."""
    max_context: Annotated[PositiveInt, Limit(1_000_000_000)] = 99
    max_response: Annotated[PositiveInt, Limit(32_768)] = 99
    """The most tokens in a reference or response, the end token included."""
    split_version: Annotated[int, Field(ge=1, le=2)] = 2
    """The algorithm that creates missing splits. Sweeps and models of formats 1 and 2 used 1."""


def is_local(path: str) -> bool:
    """Whether `data.path` is a file or folder, and so depends on the working directory."""
    return path not in NAMED_CORPORA and not path.startswith(HUB_PREFIX)
