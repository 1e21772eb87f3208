"""What a sweep asks of Ray. Ray takes seconds to import, so each function does that if it must."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from raydialog.config.experiment import Experiment
from raydialog.config.settings import ActorSettings, Settings
from raydialog.sweeps.plan import Values
from raydialog.sweeps.progress import Progress
from raydialog.sweeps.runner import SweepContext


def is_needed(experiment: Experiment) -> bool:
    """Whether to use Ray. One trial needs it only for RLlib, a cluster or requested actors."""
    connected = (ray := sys.modules.get("ray")) and ray.is_initialized()
    if connected or os.environ.get("RAY_ADDRESS") or experiment.tuner.method != "grid":
        return True
    settings = experiment.settings
    return bool(len(experiment.grid()) > 1 or settings.rllib or _requests_actors(settings.actors))


def _requests_actors(actors: ActorSettings) -> bool:
    # More CPUs than this host has can only be a reservation, which `check` refuses.
    exceeds_host = (actors.cpus or 1) > (os.cpu_count() or 1)
    is_requested = "samplers" in actors.model_fields_set or actors.scorers > 1 or exceeds_host
    return actors.learners > 1 or (actors.samplers > 0 and is_requested)


def draw(experiment: Experiment, earlier: Sequence[Values]) -> list[Values]:
    """The points of a random search, or those of an Optuna search that are known so far."""
    from raydialog.distributed import searchers

    if experiment.tuner.method == "random":
        return searchers.random_points(searchers.space(experiment), experiment.tuner.draws)
    return searchers.first_optuna_points(experiment, earlier)


def check(trials: Sequence[Settings]) -> None:
    """Refuse, before Ray starts, what RLlib would reject and what can't fit on this machine."""
    from raydialog.distributed.connection import has_cluster
    from raydialog.distributed.resources import Capacity, Node, bundles

    for settings in (each for each in trials if each.rllib):
        from raydialog.distributed.rllib.options import checked_config

        checked_config(settings)
    if not has_cluster():
        from raydialog.distributed.local_ray.embedded import cpus_and_gpus

        capacity = Capacity([Node(*cpus_and_gpus())])
        for settings in trials:
            bundles(settings, capacity)


def run(sweep: SweepContext, progress: Progress) -> None:
    """Run the trials with Tune, on the user's cluster or on a Ray of our own."""
    from raydialog.distributed.connection import connected
    from raydialog.distributed.tuning import run_tune

    # Ray prints its notices, such as of a dead actor, where the closing table goes.
    with redirect_stdout(sys.stderr), connected():
        run_tune(sweep, progress)
