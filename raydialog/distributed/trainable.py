"""The learner actor: a Tune trial that owns its samplers and scorers."""

import errno
import math
import signal
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np
import ray
from ray import tune

from raydialog.distributed.host import ActorHost
from raydialog.evaluation.metrics import direction
from raydialog.sweeps.lock import why_unusable
from raydialog.sweeps.runner import SweepContext, TrialSetRunner
from raydialog.sweeps.state import Row, unwritable

_NO_USE_RETRYING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


class LearnerActor(tune.Trainable):
    """Runs trial sets in turn. Trials keep their own checkpoints, as Tune's are pickles."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory(config["bundles"])

    def setup(self, config: dict[str, Any], sweep: SweepContext) -> None:
        self._sweep, self._problem = sweep, why_unusable(sweep.out, sweep.mark)
        self._host: ActorHost | None = None
        self._run: TrialSetRunner | None = None

    def reset_config(self, config: dict[str, Any]) -> bool:
        if self._run:
            self._run.close()
        self._run = None
        return True

    def step(self) -> dict[str, Any]:
        sweep = self._sweep
        if self._problem:
            return _refusal(f"the node {ray.util.get_node_ip_address()} {self._problem}")
        trial_set = sweep.trial_set(self.config)
        if self._run is None:
            self._host = self._host or ActorHost(sweep, int(self.trial_resources.head_cpus))
            self._run = TrialSetRunner(trial_set, self._host)
            # Before any work, the driver gets the handle that it needs to stop this actor at once.
            handle = ray.get_runtime_context().current_actor
            return {"actor": handle, "score": math.nan, "evaluations": 0}
        try:
            reports = self._run.step()
        except OSError as error:
            if error.errno not in _NO_USE_RETRYING:
                raise
            return _refusal(str(unwritable(sweep.out, error)))
        histories = self._run.histories
        evaluated_start = any(rows[0]["step"] == 0 for rows in histories if rows)
        return {
            **_mean_of_latest(histories),
            "score": score_of(histories, sweep.planner.select),
            "evaluations": self._run.evaluations,
            "trained_evaluations": self._run.evaluations - evaluated_start,
            "catching_up": self._run.is_catching_up,
            "reports": reports,
            "done": self._run.done,
        }

    def save_progress(self) -> None:
        """Write the open trials' checkpoints. The driver calls this after Ctrl-C."""
        if self._run:
            self._run.save_checkpoints()

    def cleanup(self) -> None:
        self.reset_config({})
        # Ray's handler would print a traceback if its SIGTERM came while Python was shutting down.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _refusal(reason: str) -> dict[str, Any]:
    """A result that stops the whole sweep, as every other trial would meet the same problem."""
    return {"refusal": reason, "score": math.nan}


def _mean_of_latest(histories: list[list[Row]]) -> Mapping[str, float]:
    rows = [history[-1] for history in histories if history]
    names = (name for name in (rows[0] if rows else ()) if "." not in name and name != "seed")
    numbers = [name for name in names if all(type(row.get(name)) in (int, float) for row in rows)]
    return {name: statistics.fmean(row[name] for row in rows) for name in numbers}


def score_of(histories: list[list[Row]], metric: str) -> float:
    """What a search maximises: the mean over seeds of each one's best healthy evaluation."""
    sign = direction(metric)
    healthy = ([row for row in history if not row["collapsed"]] for history in histories)
    values = (
        [sign * row[metric] for row in rows if row.get(metric) is not None] for rows in healthy
    )
    return statistics.fmean(np.fmax.reduce([math.nan, *scores]) for scores in values)
