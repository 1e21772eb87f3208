"""A sweep's folder: what it holds, and how it is written and read."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pyarrow as pa
from pydantic import BaseModel, StringConstraints, ValidationError

from raydialog.errors import InputError
from raydialog.storage import Location, read_parquet, write_parquet

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 3
MANIFEST = "sweep.json"
RESULTS = "results.parquet"
TEST_RESULTS = "test.parquet"
STEPS = "steps.parquet"
TRIALS = "trials.json"
LOOKS = "looks"

Scalar = bool | int | float | str | None
Status = Literal["waiting", "running", "finished", "stopped", "failed"]
Folder = str | os.PathLike[str] | Location

# A table has these columns even before its first row.
_ALWAYS = {
    "trial": pa.string(),
    "seed": pa.int64(),
    "epoch": pa.float64(),
    "step": pa.int64(),
    "collapsed": pa.bool_(),
    "best": pa.bool_(),
}
_KEYS = "trial", "step"
_REBUILD = "the sweep's own command rebuilds it"


class DamagedError(InputError):
    """A sweep's manifest is missing or can't be understood."""


class TrialRecord(BaseModel):
    """One trial: its value for each searched key, and how far it got."""

    # The name becomes a folder, so it must not lead out of the sweep's.
    name: Annotated[str, StringConstraints(pattern=r"^[^./\\][^/\\]*$")]
    values: dict[str, Scalar] = {}
    status: Status = "waiting"  # "stopped" is early stopping by the scheduler
    error: str | None = None
    scales: dict[str, str] = {}
    """Fingerprints of the data, tokens, reward and sampling that its metrics depend on."""
    select: str | None = None
    """The metric that chose its saved model. If None, it is the manifest's."""
    has_ungrouped_rows: bool = False
    """Whether its splits were made from conversation fragments that could not be regrouped."""
    reward_drift: str | None = None
    """How its reward's scores of fixed responses changed during the sweep, if they did."""


class Manifest(BaseModel):
    """What was run, on what, and the state of each trial."""

    format: int = FORMAT
    name: str
    description: str = ""
    """The config's `description`."""
    corpus: str
    synthetic: bool = False
    fingerprints: dict[str, str] = {}
    settings: dict[str, Any] = {}
    searched: list[str] = []
    explicit_keys: list[str] | None = None
    """The settings that the last command set. None for a sweep begun in format 1 or 2."""
    versions: dict[str, str] = {}
    began: datetime | None = None
    """When it was first run. A chat template that writes the date goes on writing this one."""
    select: str = "nll"
    earlier_selects: list[str] = []
    """Other metrics that chose its models in earlier runs."""
    starts: dict[str, str] = {}
    """The fingerprint of the model that each `train.start_from` named."""
    looks: list[str] = []
    """A fingerprint of each set of models that has had a verdict from the test split."""
    trials: list[TrialRecord] = []


def write_sweep(location: Location, manifest: Manifest, rows: Sequence[Mapping[str, Any]]) -> None:
    """Replace the results and then the manifest, so no trial is finished before it has its rows."""
    write_table(location / RESULTS, rows)
    (location / MANIFEST).write(manifest.model_dump_json(indent=1).encode())


def write_table(file: Location, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write rows as Parquet. A key that only some rows have is null in the others."""
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: _column([row.get(name) for row in rows]) for name in names}
    empty = {name: pa.array([], kind) for name, kind in _ALWAYS.items()}
    write_parquet(file, pa.table(columns or empty))


def _column(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except pa.ArrowInvalid, pa.ArrowTypeError:
        # A searched key may mix kinds, such as "auto" and 4.
        return pa.array([None if value is None else str(value) for value in values])


def read_manifest(location: Location) -> Manifest:
    file = location / MANIFEST
    try:
        if not file.exists():
            if (location / RESULTS).exists():
                raise DamagedError(f"{file} is missing; {_REBUILD}")
            problem = f"it has no {MANIFEST}" if location.exists() else "it doesn't exist"
            raise DamagedError(f"{location} is not the --out folder of a sweep: {problem}")
        content = json.loads(file.read())
    except OSError as error:
        raise InputError(f"{file} can't be read: {error}") from error
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{file} can't be read: {error}; {_REBUILD}") from error
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{file} was not written by raydialog: it has no format version")
    if version > FORMAT:
        raise InputError(f"{file} has format {version}, newer than {FORMAT}: upgrade raydialog")
    try:
        return Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise DamagedError(f"{file} is damaged: {key}: {first['msg']}; {_REBUILD}") from error


def read_table(file: Location) -> pa.Table:
    """A Parquet file of trials' rows."""
    try:
        table = read_parquet(file)
    except InputError as error:
        raise InputError(f"{error}; {_REBUILD}") from error
    if not set(_KEYS) <= set(table.column_names):
        raise InputError(f"{file} was not written by raydialog: it has no trial or step column")
    return table


def load_results(path: Folder) -> "pd.DataFrame":
    """One row per trial and evaluation, from a sweep's local or remote folder."""
    location = Location.of(path)
    read_manifest(location)
    return read_table(location / RESULTS).to_pandas()


def load_steps(path: Folder) -> "pd.DataFrame":
    """One row per trial and training step. It has none for a sweep that recorded no steps."""
    location = Location.of(path)
    read_manifest(location)
    if not (location / STEPS).exists():
        return pa.schema({name: _ALWAYS[name] for name in _KEYS}).empty_table().to_pandas()
    return read_table(location / STEPS).to_pandas()
