"""A trial's run in Weights & Biases, MLflow or trackio. Each client is imported when it is used.

The tracker itself says which step it has last. So a kill loses no step, and repeats none.
"""

import contextvars
import os
import re
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from raydialog import fingerprints
from raydialog.analysis.results import Status

PROJECT = "raydialog"
SAMPLE_COLUMNS = ["context", "reply", "reward"]


@dataclass(frozen=True)
class RunInfo:
    """What a trial is called in a tracker, and its settings."""

    group: str
    """The sweep's name and date."""
    sweep_id: str
    trial: str
    """Never sent, as it may contain a path. It only determines `id`."""
    name: str
    settings: Mapping[str, Any]

    @property
    def id(self) -> str:
        return fingerprints.of_texts(self.sweep_id, self.trial)


@dataclass(frozen=True)
class Record:
    """All that is known of one step. It is sent at once, as W&B can't add to an earlier step."""

    step: int
    metrics: Mapping[str, float]
    samples: Sequence[Sequence[Any]] = ()
    """Rows with the `SAMPLE_COLUMNS`."""


class Run(Protocol):
    last_step: int
    """The last step that the tracker had when this was opened, or -1."""
    where: str
    """Where the user finds the sweep's runs."""

    def log(self, records: Sequence[Record]) -> None: ...

    def close(self, status: Status) -> None: ...


class WandbRun:
    def __init__(self, info: RunInfo) -> None:
        import wandb

        found = wandb.setup().settings
        only_ours = wandb.Settings(
            console="off",
            silent=True,
            save_code=False,
            disable_git=True,
            host="",
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._init = partial(
            wandb.init,
            project=found.project or PROJECT,
            group=found.run_group or info.group,
            name=info.name,
            id=info.id,
            config=dict(info.settings),
            allow_val_change=True,
            resume="allow",
            reinit="create_new",
            settings=only_ours,
        )
        self._run: Any = None
        if found.mode in ("offline", "dryrun"):
            # Each start makes a folder, so none is made until there is something to put in it.
            files = Path(found.wandb_dir).glob(f"offline-run-*/run-{info.id}.wandb")
            steps = (int(row["_step"]) for file in files for row in offline_history(file))
            self.last_step, self.where = max(steps, default=-1), found.wandb_dir
        else:
            self._run = self._init()
            self.last_step, self.where = self._run.step - 1, self._run.project_url

    def log(self, records: Sequence[Record]) -> None:
        import wandb

        self._run = self._run or self._init()
        for record in records:
            self._run.log(_with_table(record, wandb.Table), step=record.step, commit=True)

    def close(self, status: Status) -> None:
        if self._run:
            self._run.finish(exit_code=int(status not in ("finished", "stopped")))


def offline_history(file: Path) -> Iterator[dict[str, str]]:
    """The rows in one of W&B's offline files, which its client has no way to read.

    The file is a LevelDB log with a header of 7 bytes. It ends early if its writer was killed.
    """
    from wandb.proto.wandb_internal_pb2 import Record as Stored

    block_size, head, whole, last = 1 << 15, struct.Struct("<IHB"), 1, 4
    with file.open("rb") as stream:
        place, content = 7, b""
        while block := stream.read(block_size):
            while place + head.size <= len(block):
                _, length, kind = head.unpack_from(block, place)
                place += head.size + length
                if place > len(block):
                    return
                content += block[place - length : place]
                if kind in (whole, last):
                    items, content = Stored.FromString(content).history.item, b""
                    if items:
                        yield {i.key or ".".join(i.nested_key): i.value_json for i in items}
            place = 0


class MlflowRun:
    _MOST_METRICS = 1000
    """What MLflow stores in one transaction."""

    def __init__(self, info: RunInfo) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = client = MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.raydialog_id = '{info.id}'")
        tags = {"raydialog_id": info.id, "sweep": info.group}
        run = earlier[0] if earlier else client.create_run(experiment, None, tags, info.name)
        self._id, self._status = run.info.run_id, run.info.status
        self.last_step, self.where = int(run.data.metrics.get("step", -1)), f"the experiment {name}"
        # A parameter can't be changed, as train.epochs is when a sweep is made longer.
        new = [Param(k, str(v)) for k, v in info.settings.items() if k not in run.data.params]
        client.log_batch(self._id, params=new)

    def log(self, records: Sequence[Record]) -> None:
        from mlflow.entities import Metric

        self._set_status("RUNNING")
        batches: list[list[Metric]] = [[]]
        for record in records:
            if record.samples:
                table = {"columns": SAMPLE_COLUMNS, "data": record.samples}
                self._client.log_dict(self._id, table, f"rollouts/step-{record.step}.json")
            metrics, now = {**record.metrics, "step": record.step}, time.time_ns() // 10**6
            if len(batches[-1]) + len(metrics) > self._MOST_METRICS:
                batches.append([])
            batches[-1] += [
                Metric(re.sub(r"[^\w/ -]", "_", name), value, now, record.step)
                for name, value in metrics.items()
            ]
        for batch in batches:
            self._client.log_batch(self._id, batch, synchronous=True)

    def close(self, status: Status) -> None:
        ends = {"finished": "FINISHED", "stopped": "FINISHED", "failed": "FAILED"}
        if (end := ends.get(status, "KILLED")) != self._status:
            self._client.set_terminated(self._id, end)

    def _set_status(self, status: str) -> None:
        if status != self._status:
            self._client.update_run(self._id, status)
            self._status = status


class TrackioRun:
    def __init__(self, info: RunInfo) -> None:
        import trackio

        project = os.environ.get("TRACKIO_PROJECT") or PROJECT
        # In a context of its own, as `init` finishes the run that its context had before.
        self._run = contextvars.Context().run(
            trackio.init,
            project,
            name=f"{info.name} {info.sweep_id[:6]}",  # A run is resumed by its name.
            group=info.group,
            config=dict(info.settings),
            resume="allow",
            private=True,  # Otherwise a new Space and its bucket are public.
            auto_log_cpu=False,
            auto_log_gpu=False,
            capture_console=False,
        )
        self.last_step, self.where = self._run._next_step - 1, f"the project {project}"

    def log(self, records: Sequence[Record]) -> None:
        import trackio

        for record in records:
            self._run.log(_with_table(record, trackio.Table), step=record.step)

    def close(self, status: Status) -> None:
        self._run.finish()


RUNS: dict[str, Callable[[RunInfo], Run]] = {
    "wandb": WandbRun,
    "mlflow": MlflowRun,
    "trackio": TrackioRun,
}


def quiet_environment(given: Mapping[str, str]) -> dict[str, str]:
    """The user's environment, in which no client reports to its maker unless that was asked for."""
    quiet = {
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # By default, a dead server takes four minutes.
        "TRACKIO_RECORD_PROVENANCE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    if not given.get("TRACKIO_SPACE_ID"):  # Even a local run asks the hub for the user's name.
        quiet["HF_HUB_OFFLINE"] = "1"
    return quiet | dict(given)


def _with_table(record: Record, table: Callable[..., Any]) -> dict[str, Any]:
    if not record.samples:
        return dict(record.metrics)
    return {**record.metrics, "rollouts": table(columns=SAMPLE_COLUMNS, data=record.samples)}
