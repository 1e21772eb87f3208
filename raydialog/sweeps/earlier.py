"""What earlier runs left in a sweep's folder: settings, rows, timings and starting models."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from pydantic import BaseModel, ValidationError

from raydialog.analysis import results
from raydialog.analysis.results import STEPS, TRIALS
from raydialog.config.keys import flatten, validate
from raydialog.config.settings import LossSettings, Settings
from raydialog.config.stored import StoredSettings, upgrade_settings
from raydialog.errors import InputError
from raydialog.policies.model_folder import ModelFolder
from raydialog.storage import Location
from raydialog.sweeps.watching.gathering import ROLLOUTS
from raydialog.training import pretraining
from raydialog.training.task import STARTS
from raydialog.training.trial_folder import Row, whole_model

TIMINGS = "pace.json"
FORMAT = 1
log = logging.getLogger(__name__)

_OURS = (
    results.RESULTS,
    results.TEST_RESULTS,
    STEPS,
    ROLLOUTS,
    TRIALS,
    TIMINGS,
    STARTS,
    pretraining.FOLDER,
    "report",
    "tuner.pkl",
    "trainable.pkl",
)


@dataclass(frozen=True)
class TrialTimings:
    """The seconds that each phase of a trial took, on so many CPUs."""

    cpus: int
    warm_up: float
    """Imports and new actors, which only the first trials of a learner wait for."""
    opening: float
    step: float
    evaluation: float
    """One evaluation, with its checkpoint."""


class SweepTimings(BaseModel):
    """The timings of the last run in a folder that trained anything, for `cluster plan`."""

    format: int = FORMAT
    lead: float
    """From the start until the first trial had its learner."""
    closing: float
    """From the last trial's end until the sweep's."""
    trials: dict[str, TrialTimings]


def read_timings(out: Location) -> SweepTimings:
    try:
        timings = SweepTimings.model_validate_json((out / TIMINGS).read())
    except FileNotFoundError:
        raise InputError(f"{out} has no {TIMINGS}: let the sweep in it finish") from None
    except OSError, ValidationError:
        raise InputError(f"{out / TIMINGS} is damaged or unreadable") from None
    if timings.format > FORMAT:
        raise InputError(f"{out / TIMINGS} has format {timings.format}: upgrade raydialog")
    return timings


class _TrialsFile(BaseModel):
    """Every trial's full settings. It has the manifest's format version, and is written first."""

    trials: dict[str, StoredSettings]
    manifest: results.Manifest | None = None
    """A copy, from which a lost one is rebuilt. Format 1 has none."""


@dataclass(frozen=True)
class Earlier:
    """What a sweep's folder already holds, which is nothing for a new sweep."""

    manifest: results.Manifest | None = None
    settings: Mapping[str, Settings] = field(default_factory=dict)
    rows: Mapping[str, list[Row]] = field(default_factory=dict)
    is_rebuilt: bool = False
    """Whether `settings` were rebuilt from the manifest, because trials.json is lost."""

    @property
    def explicit_keys(self) -> list[str] | None:
        """The keys that the last command set. None if the sweep began in format 1 or 2."""
        return self.manifest.explicit_keys if self.manifest else None


def write_trials(
    out: Location, settings: Mapping[str, Settings], manifest: results.Manifest
) -> None:
    content = _TrialsFile(trials=dict(settings), manifest=manifest)
    (out / TRIALS).write(content.model_dump_json().encode())


def read_earlier(out: Location) -> Earlier:
    try:
        stored = _TrialsFile.model_validate_json((out / TRIALS).read())
    except OSError, ValidationError:
        stored = None
    try:
        manifest = results.read_manifest(out)
    except results.DamagedError:
        if stored is None:
            check_is_free(out, (results.MANIFEST, *_OURS))
            return Earlier()
        manifest = stored.manifest or _manifest_of(out, stored.trials)
        log.warning(
            "%s was missing or damaged, and is rebuilt from %s", out / results.MANIFEST, TRIALS
        )
    if manifest.format == 1:  # Which wrote neither of these.
        check_is_free(out, (STEPS, ROLLOUTS))
    known, rows = stored.trials if stored else {}, _rows(out)
    has_references = any(row.get("nll") for row in chain.from_iterable(rows.values()))
    settings = {
        record.name: known.get(record.name)
        or _rebuild_settings(out, manifest, record, has_references)
        for record in manifest.trials
    }
    return Earlier(manifest, settings, rows, is_rebuilt=stored is None)


def check_is_free(out: Location, names: Iterable[str]) -> None:
    """Refuse to write where something lies that this sweep has no record of."""
    for name in sorted(set(names).intersection(out.names())):
        raise InputError(
            f"{out} has a {name} that no sweep there has a record of; give another --out, "
            "and train.start_from to go on from a model in this one"
        )


def _manifest_of(out: Location, trials: Mapping[str, Settings]) -> results.Manifest:
    log.warning(
        "Without its %s, there is no telling whether %s had this data", results.MANIFEST, out
    )
    return results.Manifest(
        name="", corpus="", trials=[results.TrialRecord(name=name) for name in trials]
    )


def _rebuild_settings(
    out: Location, manifest: results.Manifest, record: results.TrialRecord, has_references: bool
) -> Settings:
    """Return a trial's settings from the manifest, which has those of the first treatment."""
    values = dict(flatten(upgrade_settings(manifest.settings)))
    if record.select:
        values["train.select"] = record.select
    has_references |= record.select == "nll"  # It may have no rows yet.
    has_default_mle = (
        manifest.explicit_keys is not None and "loss.mle" not in manifest.explicit_keys
    )
    if record.values.get("loss.alpha") == 0 and has_default_mle and has_references:
        values["loss.mle"] = LossSettings().mle
    try:
        return validate(Settings, values | record.values)
    except InputError:
        raise InputError(
            f"{out / TRIALS} is missing or damaged; restore it, or give another --out, "
            "and train.start_from to go on from a model in this one"
        ) from None


def _rows(out: Location) -> dict[str, list[Row]]:
    """Each trial's rows. If they are lost, the trials give them again from their checkpoints."""
    try:
        table = results.read_table(out / results.RESULTS).to_pylist()
    except InputError:
        log.warning(
            "%s is missing or damaged, and is rebuilt from the trials", out / results.RESULTS
        )
        return {}
    # A trial of format 1 is known by its rows' having no such column.
    fingerprinted = {row["trial"] for row in table if row.get("weights")}
    rows: dict[str, list[Row]] = {}
    for row in table:
        if (trial := row.pop("trial")) not in fingerprinted:
            row.pop("weights", None)
        rows.setdefault(trial, []).append(row)
    return rows


def copy_start(out: Location, model: ModelFolder) -> None:
    if whole_model(copy := out / STARTS / model.fingerprint) is None:
        model.write(copy)


def copies_to_use(out: Location, earlier: results.Manifest | None) -> dict[str, str]:
    """The sweep's copy of each `train.start_from` model that has changed or gone since."""
    copies = {}
    for given, fingerprint in (earlier.starts if earlier else {}).items():
        there, copy = whole_model(Location.of(given)), out / STARTS / fingerprint
        if (there is None or there.fingerprint != fingerprint) and whole_model(copy):
            log.info("%s has changed since this sweep began; using the copy in %s", given, copy)
            copies[given] = str(copy)
    return copies
