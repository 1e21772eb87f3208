"""Running a sweep's trials with Ray Tune, and the driver's part in Tune's loop."""

import logging
import math
import os
import posixpath
import re
import signal
import threading
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ray
from ray import tune
from ray.tune.logger import JsonLoggerCallback

from raydialog.config.section import Trait, keys_with
from raydialog.distributed import searchers
from raydialog.distributed.local_ray.processes import environment
from raydialog.distributed.notices import LostNodes, cause_of, exception_in
from raydialog.distributed.resources import bundles, this_cluster
from raydialog.distributed.trainable import LearnerActor, score_of
from raydialog.errors import InputError
from raydialog.sweeps.plan import Planner, Values
from raydialog.sweeps.progress import Progress
from raydialog.sweeps.runner import SweepContext
from raydialog.sweeps.state import SweepState
from raydialog.training.trial_folder import CHOSEN, LAST

log = logging.getLogger(__name__)

MOST_RESTARTS = 10
"""How often one trial may be restarted with no evaluation in between."""
SAVE_TIMEOUT_SECONDS = 120
"""How long an interrupted sweep waits for its trials' checkpoints."""
_UNUSED_PICKLES = re.compile(
    r"(tuner|trainable|params|error)\.pkl|(searcher-|search_gen_)state-[\d_-]+\.\w+"
)
"""Tune's pickles that neither raydialog nor `ExperimentAnalysis` reads."""
_TUNE_STATE = re.compile(r"(experiment_|basic-variant-|searcher-|search_gen_)state-[\d_-]+\.\w+")
_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # It would end normally, with partial results.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S_AUTOSCALER": "1e9",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new one prints a banner even when told to be silent.
}


class SweepStopper(tune.Stopper):
    """Ends a sweep early. An exception thrown through Tune would leave its actors running."""

    def __init__(self) -> None:
        self.reason: BaseException | None = None
        self.given_up: set[str] = set()
        """Tune's ids of the trials to end, while the others go on."""
        self.is_forced = False
        """Whether a second signal has asked to stop without waiting for checkpoints."""

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return trial_id in self.given_up

    def stop_all(self) -> bool:
        return self.reason is not None

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        def handle(number: int, _: object) -> None:
            is_last_resort, self.is_forced = self.is_forced, self.reason is not None
            interrupted = number == signal.SIGINT
            self.reason = KeyboardInterrupt() if interrupted else SystemExit(128 + number)
            if is_last_resort:
                raise self.reason

        may_handle = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if may_handle else ()
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class SweepCallback(tune.Callback):
    """Passes on what happens to Tune's trials to the sweep's state, and counts their restarts."""

    def __init__(self, sweep: SweepContext, progress: Progress, stopper: SweepStopper) -> None:
        self._sweep, self._progress, self._stopper = sweep, progress, stopper
        self._state = progress.state
        self._actors: dict[Any, Any] = {}
        self._names: dict[Any, list[str]] = {}
        self._restarts: Counter[Any] = Counter()
        self._lost_nodes = LostNodes()

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles its callbacks into the folder.

    def on_step_end(self, trials: Sequence[Any], **_: Any) -> None:
        self._enter(trials)
        self._lost_nodes.report()
        if not self._actors:
            self._progress.waiting()
        try:
            self._state.write_if_due()
        except InputError as error:
            self._stopper.reason = self._stopper.reason or error
        reason = self._stopper.reason  # Read once, as a signal may set it at any time.
        if isinstance(reason, KeyboardInterrupt) and self._actors:
            self._save_checkpoints()
        # Otherwise Tune waits for each to end its step, and `ray job stop` gives three seconds.
        while reason and self._actors:
            ray.kill(self._actors.popitem()[1])

    def on_trial_start(self, trials: Sequence[Any], trial: Any, **_: Any) -> None:
        self._enter(trials)
        self._state.conclude(self._names[trial], "running")
        self._progress.started()

    def on_trial_result(self, trial: Any, result: dict[str, Any], **_: Any) -> None:
        if refusal := result.get("refusal"):
            self._stopper.reason = InputError(refusal)
        # These are taken out, as Tune keeps and saves each trial's last result.
        if "actor" in result:
            self._actors[trial] = result.pop("actor")
        for report in result.pop("reports", ()):
            if report.rows and report.rows[-1]["step"] > self._state.step_of(report.name):
                self._restarts[trial] = 0
            self._progress.report(report)

    def on_trial_recover(self, trial: Any, **_: Any) -> None:
        has_answered, failure = self._actors.pop(trial, None) is not None, _last_failure(trial)
        self._state.conclude(self._names.get(trial, ()), "waiting")
        self._restarts[trial] += 1
        if not has_answered and (raised := exception_in(failure)):
            # Such as a node without raydialog or the bucket's keys, which all trials would meet.
            self._stopper.reason = InputError(f"a learner can't start on its node: {raised}")
        elif self._restarts[trial] > MOST_RESTARTS:
            self._stopper.given_up.add(trial.trial_id)
            self._fail(trial)
        else:
            log.warning("%s goes on from its checkpoint, after: %s", trial, cause_of(failure))

    def on_trial_complete(self, trial: Any, **_: Any) -> None:
        self._actors.pop(trial, None)
        self._state.conclude(self._names[trial], "stopped")
        for name in self._names[trial]:
            self._list_models(trial, name)

    def on_trial_error(self, trials: Sequence[Any], trial: Any, **_: Any) -> None:
        self._enter(trials)
        self._actors.pop(trial, None)
        self._fail(trial)

    def _save_checkpoints(self) -> None:
        """Wait for every running trial's checkpoint, until a timeout or a second signal."""
        log.warning("Saving checkpoints. Press Ctrl-C again to stop without them")
        pending = [actor.save_progress.remote() for actor in self._actors.values()]
        deadline = time.monotonic() + SAVE_TIMEOUT_SECONDS
        while pending and not self._stopper.is_forced and time.monotonic() < deadline:
            pending = ray.wait(pending, num_returns=len(pending), timeout=0.2)[1]

    def _list_models(self, trial: Any, name: str) -> None:
        """Give Tune the saved models, where they lie, as checkpoints for `get_best_checkpoint`.

        Only an ended trial has any, so Tune never restores one.
        """
        select = self._state.settings[name].train.select
        for number, row in enumerate(self._state.rows.get(name, []), 1):
            if row.get("folder") in (CHOSEN, LAST) and not row["collapsed"]:
                folder = self._sweep.out / name / row["folder"]
                metrics = {key: math.nan if value is None else value for key, value in row.items()}
                metrics |= {"score": score_of([[row]], select), "training_iteration": number}
                checkpoint = tune.Checkpoint(folder.path, folder.filesystem)
                trial.on_checkpoint(SimpleNamespace(checkpoint=checkpoint, metrics=metrics))

    def _fail(self, trial: Any) -> None:
        error = f"it was restarted again and again, last after: {cause_of(_last_failure(trial))}"
        log.error("%s failed: %s", trial, error)
        self._state.conclude(self._names[trial], "failed", error)

    def _enter(self, trials: Sequence[Any]) -> None:
        for trial in trials[len(self._names) :]:
            trial_set = self._sweep.trial_set(trial.config)
            self._state.enter(trial_set)
            self._names[trial] = [planned.name for planned in trial_set]


def _last_failure(trial: Any) -> str:
    """Tune gives callbacks only a file of errors."""
    return Path(trial.error_file).read_text().rpartition("Failure #")[2].strip()


class EvaluationLogger(JsonLoggerCallback):
    """Tune's result.json, without heartbeats, or the rows that a restarted learner gives again."""

    def __init__(self) -> None:
        super().__init__()
        self._logged: dict[str, int] = {}

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        if result.get("evaluations", 0) > self._logged.get(trial.trial_id, 0):
            self._logged[trial.trial_id] = result["evaluations"]
            super().log_trial_result(iteration, trial, result)


def run_tune(sweep: SweepContext, progress: Progress) -> None:
    experiment, configs = sweep.planner.experiment, sweep.planner.configs
    tuner, out, stopper = experiment.tuner, sweep.out, SweepStopper()
    sweep = replace(sweep, tasks={key: ray.put(task) for key, task in sweep.tasks.items()})
    trainable = tune.with_parameters(LearnerActor, sweep=sweep)
    trainable.__qualname__ = LearnerActor.__name__  # What `ps` and the dashboard show.
    with _quietly():
        describe = _describer(sweep.planner)
        searcher, count = searchers.InOrder(configs, describe), len(configs)
        if tuner.method == "optuna":
            searcher = searchers.OptunaRounds(configs, describe, searchers.space(experiment))
            count = max(count, tuner.draws)
        _forget_tunes_files(sweep, progress.state)
        tunes = tune.Tuner(
            trainable,
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                num_samples=count,
                scheduler=searchers.Asha() if tuner.asha else None,
                reuse_actors=True,
                trial_name_creator=lambda trial: trial.config["name"],
                trial_dirname_creator=lambda trial: trial.config["name"],
            ),
            run_config=tune.RunConfig(
                name=out.name,
                storage_path=posixpath.dirname(out.path),
                storage_filesystem=out.filesystem,
                verbose=0,
                stop=stopper,
                callbacks=[SweepCallback(sweep, progress, stopper), EvaluationLogger()],
                failure_config=tune.FailureConfig(max_failures=-1),  # The callback counts.
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        with stopper.on_signals():
            try:
                tunes.fit()
            finally:
                _delete_unused_pickles(sweep, progress.state)
    if stopper.reason:
        raise stopper.reason


def _describer(planner: Planner) -> searchers.Describe:
    """Refuse what can never fit, and return a function from searched values to Tune's config."""
    reserving = keys_with(Trait.RESERVES, planner.experiment.settings)
    keys, capacity = [key for key in planner.searched if key in reserving], this_cluster()

    def layout(values: Values) -> tuple[Any, ...]:
        return tuple(values[key] for key in keys)

    reserved = {
        key: bundles(planner.trial_set(config)[0].settings, capacity, len(planner.configs))
        for key, config in {layout(config): config for config in planner.configs}.items()
    }
    return lambda values: {
        "name": planner.trial_set(values)[0].name,
        "settings": values,
        "bundles": reserved[layout(values)],
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide Tune's page of traceback for a lost actor, which is in the trial's error.txt."""
    logger = logging.getLogger("ray.tune")
    level = logger.level
    # By default, a searcher's trials wait for room one at a time, which an autoscaler would copy.
    pending = {"TUNE_MAX_PENDING_TRIALS_PG": os.environ.get("TUNE_MAX_PENDING_TRIALS_PG", "200")}
    with environment(_ENVIRONMENT | pending), warnings.catch_warnings(action="ignore"):
        logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            logger.setLevel(level)


def _delete_unused_pickles(sweep: SweepContext, state: SweepState) -> None:
    """Delete the pickles that Tune has no option to omit, and that only `Tuner.restore` reads."""
    with suppress(OSError):  # A storage failure is reported where results are written.
        for directory in (sweep.out, *(sweep.out / name for name in state.records)):
            for name in filter(_UNUSED_PICKLES.fullmatch, directory.names()):
                (directory / name).delete()


def _forget_tunes_files(sweep: SweepContext, state: SweepState) -> None:
    """Delete Tune's records of earlier runs, as every trial gives it its whole history again."""
    for name in sweep.out.names():
        if _TUNE_STATE.fullmatch(name):
            (sweep.out / name).delete()
        elif name in state.records:
            (sweep.out / name / "result.json").delete()
