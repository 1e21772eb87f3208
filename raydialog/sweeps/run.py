"""A sweep from its settings to its closing table. Bad input is refused before Ray starts."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Protocol

from raydialog.analysis.formats import counted, listed
from raydialog.analysis.results import Manifest, load_results
from raydialog.config.experiment import Experiment
from raydialog.config.resolve import Resolver
from raydialog.config.settings import Settings
from raydialog.errors import InputError
from raydialog.other_process import OtherProcess
from raydialog.rewards.function.callables import Callables
from raydialog.rewards.judge import ANSWERS, check_judges, usage_of
from raydialog.storage import Location
from raydialog.sweeps.checks import check_scales_match, check_trials
from raydialog.sweeps.defaults import apply_sweep_defaults
from raydialog.sweeps.earlier import (
    TIMINGS,
    Earlier,
    SweepTimings,
    check_is_free,
    copies_to_use,
    read_earlier,
)
from raydialog.sweeps.lock import claimed, resolve_out
from raydialog.sweeps.plan import PlannedTrial, Planner, Values
from raydialog.sweeps.progress import Progress
from raydialog.sweeps.run_plan import RunPlan
from raydialog.sweeps.runner import Host, SweepContext, TrialSetRunner
from raydialog.sweeps.state import SweepState, unwritable, versions
from raydialog.sweeps.watching.feed import TrackerFeed, installed_trackers
from raydialog.sweeps.watching.live import LIVE_HEARTBEAT, is_at_a_terminal, showing
from raydialog.training import pretraining
from raydialog.training.task import Task, Tasks

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """What `raydialog.train` and `raydialog.sweep` return."""

    out: str
    summary: str
    """The text that the command prints at its end."""
    best_model: str | None
    """The best model's folder, for `raydialog.load`."""
    failed: tuple[str, ...]
    """The names of the trials that failed."""
    errors: tuple[str, ...] = ()
    """Why each of them did."""

    @property
    def results(self) -> "pd.DataFrame":
        return load_results(self.out)


class Backend(Protocol):
    """The parts of a sweep that need Ray, as `distributed/backend.py` has them."""

    def is_needed(self, experiment: Experiment) -> bool: ...

    def draw(self, experiment: Experiment, earlier: Sequence[Values]) -> list[Values]: ...

    def check(self, trials: Sequence[Settings]) -> None: ...

    def run(self, sweep: SweepContext, progress: Progress) -> None: ...


@dataclass(frozen=True)
class _PlannedSweep:
    """A sweep whose settings are final and checked. Its rewards and partners are not built yet."""

    planner: Planner
    trials: list[PlannedTrial]
    earlier: Earlier
    tasks: Tasks
    start_time: datetime
    plan: RunPlan


def plan_sweep(experiment: Experiment, out: str | os.PathLike[str], backend: Backend) -> RunPlan:
    """Return the plan of a run, without writing to `out`, starting Ray or calling an endpoint."""
    return _plan_trials(experiment, resolve_out(out), backend).plan


def _plan_trials(
    experiment: Experiment,
    output_directory: Location,
    backend: Backend,
    callables: Callables | None = None,
    other_process: OtherProcess | None = None,
) -> _PlannedSweep:
    earlier = read_earlier(output_directory)
    start_time = (earlier.manifest and earlier.manifest.began) or datetime.now()
    resolver = Resolver(copies_to_use(output_directory, earlier.manifest))
    experiment = replace(experiment, resolve=resolver)
    other_process = other_process if backend.is_needed(experiment) else None
    tasks = Tasks(callables, start_time, output_directory, other_process)
    experiment = apply_sweep_defaults(experiment, earlier, tasks)
    planner = Planner(experiment, earlier.settings, backend.draw)
    trials = [trial for config in planner.configs for trial in planner.trial_set(config)]
    planner.check_extends(trials, output_directory)
    by_name = {trial.name: trial.settings for trial in trials}
    check_is_free(output_directory, by_name.keys() - earlier.settings.keys())
    treatments = [settings for settings in by_name.values() if settings.loss.alpha]
    controls = [settings for settings in by_name.values() if not settings.loss.alpha]
    main_settings, uses_ray = (treatments or controls)[0], backend.is_needed(experiment)
    if uses_ray:
        backend.check(
            [trial.settings for trial in trials if trial.settings.seed == main_settings.seed]
        )
    check_trials(by_name, earlier, tasks)
    draw_count = experiment.tuner.draws if experiment.tuner.method == "optuna" else 0
    plan = RunPlan(
        name=experiment.name,
        output_directory=str(output_directory),
        settings=main_settings,
        control=controls[0] if controls and treatments else None,
        corpus=tasks.corpus(main_settings),
        search=experiment.search,
        trial_count=max(len(by_name), draw_count * len(planner.seeds)),
        uses_ray=uses_ray,
    )
    return _PlannedSweep(planner, trials, earlier, tasks, start_time, plan)


def run_sweep(
    experiment: Experiment,
    out: str | os.PathLike[str],
    backend: Backend,
    callables: Callables | None = None,
    live: bool = False,
) -> Outcome:
    """With `live`, progress is shown in a live view if standard error is a terminal."""
    folder, began = resolve_out(out), time.monotonic()
    with claimed(folder) as mark, ExitStack() as stack:
        other = stack.enter_context(closing(OtherProcess()))
        planned = _plan_trials(experiment, folder, backend, callables, other)
        planner, earlier, tasks, plan = (
            planned.planner,
            planned.earlier,
            planned.tasks,
            planned.plan,
        )
        experiment, first = planner.experiment, plan.settings
        trackers = installed_trackers(first.train.report_to)
        for settings in experiment.extremes() if experiment.tuner.method == "optuna" else ():
            tasks.of(settings)  # Optuna may choose any of them, once the tasks have been sent out.
        if experiment.tuner.asha and not earlier.settings:
            check_scales_match([trial.settings for trial in planned.trials], planner.select, tasks)
        corpus, before = plan.corpus, earlier.manifest
        began_in_old_format = bool(earlier.settings) and earlier.explicit_keys is None
        selects = [*before.earlier_selects, before.select] if before else []
        manifest = Manifest(
            name=experiment.name,
            corpus=corpus.name,
            synthetic=corpus.synthetic,
            fingerprints={"data": corpus.fingerprint},
            settings=first.model_dump(mode="json"),
            searched=planner.searched,
            explicit_keys=None if began_in_old_format else sorted(experiment.explicit_keys),
            description=experiment.description,
            versions=versions(),
            began=planned.start_time,
            select=first.train.select,
            earlier_selects=sorted(set(selects) - {first.train.select}),
            looks=before.looks if before else [],
        )
        state = SweepState(folder, manifest, earlier, tasks)
        state.enter(planned.trials)
        state.write()
        other.close()

        trials = plan.trial_count
        log.info("%s", plan.format_text(len(state.ended())))
        _report_unused_data(tasks.of(first))
        sweep = SweepContext(folder, mark, planner, tasks.by_key, earlier.rows, state.ended())
        live = live and is_at_a_terminal()
        progress = Progress(state, trials, live)
        for tracker in trackers:
            feed = stack.enter_context(TrackerFeed(tracker, folder, manifest, state))
            progress.watchers.append(feed.report)
        try:
            folder.clear_partial_files()
            state.copy_starts()
            if len(sweep.ended) < trials:
                check_judges(each for t in tasks.by_key.values() for each in (t.reward, t.checks))
                run = backend.run if plan.uses_ray else _run_here
                if live:
                    with showing(experiment.name, progress):
                        run(replace(sweep, heartbeat=LIVE_HEARTBEAT), progress)
                else:
                    run(sweep, progress)
            outcome = _conclude(folder, state)
            if state.timings and progress.began:
                lead, rest = progress.began - began, time.monotonic() - progress.last_heard
                timings = SweepTimings(lead=lead, closing=rest, trials=state.timings)
                (folder / TIMINGS).write(timings.model_dump_json(indent=1).encode())
        except BaseException as error:
            if not isinstance(error, Exception):
                log.warning("Stopped. The same command goes on from the checkpoints in %s", folder)
            with suppress(InputError):  # The first error says more.
                state.save_interrupted()
            if isinstance(error, OSError) and not isinstance(error, ConnectionError):
                raise unwritable(folder, error) from None
            raise
        return outcome


def _report_unused_data(task: Task) -> None:
    corpus = task.corpus
    prompts = sum(int(split.cut_prompts.sum()) for split in corpus.splits)
    references = sum(int(split.cut_references.sum()) for split in corpus.splits)
    log.log(
        logging.WARNING if task.start.size and prompts + references else logging.INFO,
        "Cut to fit: %s (data.max_context=%d) and %s (data.max_response=%d)",
        *(counted(prompts, "prompt"), corpus.train.max_context),
        *(counted(references, "reference"), corpus.max_response),
    )
    unused = [name for name in corpus.unused_columns if name not in (task.reward.columns or ())]
    if unused and not task.partners:  # A partner gets every column.
        log.warning("Columns that no model sees, and no reward names: %.300s", ", ".join(unused))


def _run_here(sweep: SweepContext, progress: Progress) -> None:
    import torch

    trial_set = sweep.planner.trial_set(sweep.planner.configs[0])
    host = Host(sweep, trial_set[0].settings.actors.cpus or torch.get_num_threads())
    progress.started()
    with closing(TrialSetRunner(trial_set, host)) as run:
        while not run.done:
            for report in run.step():
                progress.report(report)
            progress.state.write_if_due()


def _conclude(folder: Location, state: SweepState) -> Outcome:
    from raydialog.analysis.report.page import PAGE, write_report
    from raydialog.analysis.summary import summary
    from raydialog.analysis.verdict import analyse

    state.finish()
    (folder / pretraining.FOLDER).delete()
    notes = ""
    if usage := usage_of(folder / ANSWERS):
        requests, tokens = counted(usage["requests"], "request"), counted(usage["tokens"], "token")
        notes = f"The judge's stored answers took {requests} and {tokens}, over all runs.\n\n"
    for why in dict.fromkeys(state.stalled.values()):
        names = listed([name for name, its in state.stalled.items() if its == why])
        notes += f"Nothing was learned from the reward in {names}: {why}.\n\n"
    analysis = analyse([folder])
    page, best = write_report(analysis) / PAGE, analysis.verdicts[0].model
    failed = {name: r.error or "" for name, r in state.records.items() if r.status == "failed"}
    model = str(best.folder) if best else None
    return Outcome(
        str(folder), notes + summary(analysis, page), model, (*failed,), (*failed.values(),)
    )
