"""Recording what any cluster does during sweeps, as Parquet, a summary and a figure."""

import io
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from raydialog.analysis.results import MANIFEST, read_manifest
from raydialog.distributed.connection import connected, has_cluster
from raydialog.errors import InputError
from raydialog.storage import Location, write_parquet
from raydialog.sweeps.lock import CLAIM
from raydialog.sweeps.state import unwritable
from raydialog.terminal import printable, text_table

FORMAT = b"1"
TIMELINE, SUMMARY, FIGURE = "timeline.parquet", "summary.parquet", "autoscaling.png"
log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 1
_SAVE_SECONDS = 60


@dataclass(frozen=True)
class Snapshot:
    seconds: float
    nodes: int
    """How many nodes have CPUs."""
    cpus: float
    reserved_cpus: float
    running: int
    waiting: int
    driver: bool
    """Whether the sweep's command was running."""


Timelines = dict[str, list[Snapshot]]


@dataclass(frozen=True)
class ClusterUse:
    label: str
    most_nodes: int
    makespan_seconds: float
    node_seconds: float
    use: float
    """The share of the nodes' CPU time that was reserved."""

    @classmethod
    def of(cls, label: str, samples: Sequence[Snapshot]) -> "ClusterUse":
        spans = np.diff([sample.seconds for sample in samples])

        def total(field: str) -> float:
            return float(np.dot(spans, [getattr(sample, field) for sample in samples[:-1]]))

        use = total("reserved_cpus") / (total("cpus") or 1)
        return cls(label, max(s.nodes for s in samples), total("driver"), total("nodes"), use)


def summary_text(timelines: Timelines) -> str:
    rows = [["cluster", "most nodes", "makespan, s", "node-seconds", "use"]]
    for use in (ClusterUse.of(*timeline) for timeline in timelines.items()):
        numbers = f"{use.makespan_seconds:.0f}", f"{use.node_seconds:.0f}", f"{use.use:.2f}"
        rows.append([printable(use.label), str(use.most_nodes), *numbers])
    return text_table(rows)


def read_timelines(out: Location) -> Timelines:
    timelines: Timelines = {}
    if (file := out / TIMELINE).exists():
        try:
            table = pq.read_table(pa.BufferReader(file.read()))
        except OSError, pa.ArrowException:
            raise InputError(f"{file} is damaged or unreadable") from None
        if (table.schema.metadata or {}).get(b"raydialog") != FORMAT:
            raise InputError(f"{file} is not a recording by this version of raydialog")
        for row in table.to_pylist():
            timelines.setdefault(row.pop("label"), []).append(Snapshot(**row))
    return timelines


def save_timelines(out: Location, timelines: Timelines, figure: bool = True) -> None:
    rows = [{"label": label, **asdict(s)} for label, samples in timelines.items() for s in samples]
    summaries = [asdict(ClusterUse.of(*timeline)) for timeline in timelines.items()]
    try:
        for name, content in ((TIMELINE, rows), (SUMMARY, summaries)):
            write_parquet(out / name, pa.Table.from_pylist(content, metadata={"raydialog": FORMAT}))
        if figure:
            (out / FIGURE).write(_figure(timelines))
    except OSError as error:
        raise unwritable(out, error) from None


def _figure(timelines: Timelines) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(11, 0.6 + 1.9 * len(timelines)), layout="constrained")
    grid = figure.subplots(len(timelines), 3, sharex=True, sharey="col", squeeze=False)
    for (nodes, trials, use), (label, samples) in zip(grid, timelines.items(), strict=True):
        of = {f.name: np.array([getattr(s, f.name) for s in samples]) for f in fields(Snapshot)}
        seconds, summary = of["seconds"], ClusterUse.of(label, samples)
        nodes.fill_between(seconds, of["nodes"], step="post", alpha=0.7)
        for status in ("waiting", "running"):
            trials.step(seconds, of[status], where="post", label=status)
        use.fill_between(seconds, of["reserved_cpus"] / of["cpus"].clip(1), step="post", alpha=0.7)
        titles = (
            printable(label),
            f"makespan {summary.makespan_seconds:,.0f} s",
            f"{summary.node_seconds:,.0f} node-seconds, {summary.use:.0%} used",
        )
        names = ("nodes", "trials", "CPUs reserved / CPUs")
        for axes, title, name in zip((nodes, trials, use), titles, names, strict=True):
            axes.set_title(title, loc="left", fontsize=9, parse_math=False)
            axes.set_ylabel(name, fontsize=9)
            axes.spines[["top", "right"]].set_visible(False)
        for axes in (nodes, trials):
            axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    grid[0, 1].legend(frameon=False, fontsize=8)
    for axes in grid[-1]:
        axes.set(xlabel="seconds", ylim=(0, None))
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()


@dataclass(frozen=True)
class Recording:
    sweep: Location
    out: Location
    label: str
    linger: float
    """How long to wait, after the sweep, for the nodes that it added to go."""


def record(recording: Recording, timelines: Timelines) -> None:
    """Adds a timeline to those given, and saves them all, also when interrupted."""
    if not has_cluster():
        raise InputError("there is no cluster to record: set RAY_ADDRESS, or run this as a job")
    if recording.label in timelines:
        raise InputError(f"{recording.out} already has {recording.label}; give another --label")
    samples: list[Snapshot] = []
    with connected():
        log.info("Recording until the sweep in %s has run", recording.sweep)
        began = saved = time.monotonic()
        last_running = None
        timelines[recording.label] = samples
        try:
            while True:
                samples.append(now := _sample(recording.sweep, time.monotonic() - began))
                if now.driver:
                    last_running = now.seconds
                elif last_running is not None and (
                    now.nodes <= samples[0].nodes or now.seconds > last_running + recording.linger
                ):
                    return
                if time.monotonic() > saved + _SAVE_SECONDS:
                    save_timelines(recording.out, timelines, figure=False)
                    saved = time.monotonic()
                time.sleep(_SAMPLE_SECONDS)
        finally:
            if samples:
                save_timelines(recording.out, timelines)


def _sample(sweep: Location, seconds: float) -> Snapshot:
    cpus = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
    reserved = max(0.0, sum(cpus) - ray.available_resources().get("CPU", 0))
    trials = read_manifest(sweep).trials if (sweep / MANIFEST).exists() else []
    count = Counter(trial.status for trial in trials)
    return Snapshot(
        seconds=seconds,
        nodes=sum(map(bool, cpus)),
        cpus=float(sum(cpus)),
        reserved_cpus=reserved,
        running=count["running"],
        waiting=count["waiting"],
        driver=(sweep / CLAIM).exists(),
    )
