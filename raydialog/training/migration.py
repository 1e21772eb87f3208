"""Bringing a trial of format 1 or 2 up to date, from its checkpoint and the models that it has."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydialog.config.settings import SamplingSettings, Settings
from raydialog.data.corpus import Split
from raydialog.errors import DivergedError, InputError
from raydialog.evaluation.metrics import SCORE_STATISTICS
from raydialog.evaluation.scores import (
    apply_common_minimum,
    has_unscored_training_samples,
    is_score_metric,
    lacks_score_statistics,
)
from raydialog.policies.decoding import LogitsFilter
from raydialog.policies.policy import Policy
from raydialog.rollouts import Rollouts
from raydialog.sequences import Sequences
from raydialog.training.checkpoints import Arrays
from raydialog.training.evaluator import Evaluator, Row
from raydialog.training.saved_models import SavedModels
from raydialog.training.schedule import Schedule, Stream
from raydialog.training.trial_folder import CHOSEN, KEPT, LAST, whole_model


def migrate_arrays(arrays: Arrays, settings: Settings, split: Split, ends: list[int]) -> Arrays:
    """Complete the rollouts in a checkpoint. Format 1 left out what could be worked out again."""
    migrated = dict(arrays)
    for number in [int(key.partition("/")[0]) for key in arrays if key.endswith("/lengths")]:
        old = {key: migrated.pop(key) for key in arrays if key.startswith(f"{number}/")}
        stored: dict[str, Any] = {key.partition("/")[2]: array for key, array in old.items()}
        responses = Sequences(stored.pop("tokens"), stored.pop("lengths"))
        seed = Stream.ROLLOUTS.seed(settings.seed, number)
        keys = LogitsFilter.mask_keys(seed, len(responses), settings.data.max_response)
        rollouts = Rollouts(
            split.batch(Schedule(settings, len(split)).at(number).pairs).contexts,
            responses,
            drawn=np.ones(len(responses.tokens), bool),
            finished=np.isin(responses.tokens[responses.lasts], ends),
            scored=np.ones(len(responses), bool),
            seed=seed,
            mask_keys=keys[responses.rows, responses.positions],
            **stored,
        )
        migrated |= {f"{number}/{name}": array for name, array in rollouts.arrays().items()}
    return migrated


def migrate_rows(
    rows: Sequence[Row], latest: Policy | None, models: SavedModels, evaluator: Evaluator
) -> list[Row]:
    """Find which saved model each row measured, by its NLL, as format 1 didn't record that.

    Format 1 also sampled for `sampled_reward` without the `sampling` settings. Where those
    matter, its values move to another column, and the models that still exist are measured again.
    """
    migrated = [row | {"weights": None} for row in rows]
    is_filtered = evaluator.settings.sampling.model_dump() != SamplingSettings().model_dump()
    for row in migrated if is_filtered else ():
        for name in ("sampled_reward", "sampled_reward_error"):
            row[f"plain_{name}"], row[name] = row[name], None

    def recognise(policy: Policy, candidates: Sequence[Row], folder: str | None = None) -> None:
        found = evaluator.validate(policy, step=-1)
        row = min(candidates, key=lambda row: abs(row["nll"] - found["nll"]))
        if math.isclose(row["nll"], found["nll"], rel_tol=1e-4):
            with models.of(policy, row["step"]) as model:
                row["weights"] = model.fingerprint
                row |= {name: found[name] for name in found if row.get(name) is None}
                if folder:
                    models.write(model, folder)

    exact = models.load(None, "float32")  # Format 1 measured every model so.
    if migrated[0]["step"] == 0:
        recognise(exact, migrated[:1])
    if latest is not None:
        exact.load_weights(latest.trained_weights())
        recognise(exact, migrated[-1:])
    for name in (*(f"{KEPT}/{name}" for name in (models.folder / KEPT).names()), LAST, CHOSEN):
        if saved := whole_model(models.folder / name):
            steps = [row for row in migrated if saved.card.step in (None, row["step"])]
            try:
                recognise(models.load(saved, "float32"), steps or migrated, name)
            except InputError, DivergedError:
                continue  # It is damaged, which format 1 had no checksum to show.
    return migrated


def rescore_rows(rows: Sequence[Row], models: SavedModels, evaluator: Evaluator) -> list[Row]:
    """Score the existing models again where formats 1 and 2 left unscored responses out."""
    rescored_rows = [dict(row) for row in rows]
    for row in rescored_rows if has_unscored_training_samples(rows) else ():
        if lacks_score_statistics(row) and models.has_model(row):
            metrics = evaluator.validate(models.policy_of(row), row["step"])
            row |= {
                name: value
                for name, value in metrics.items()
                if is_score_metric(name) or name.startswith(SCORE_STATISTICS)
            }
    return apply_common_minimum(rescored_rows)
