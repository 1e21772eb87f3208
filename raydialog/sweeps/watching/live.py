"""The live view in a terminal: progress, each running trial's trend, and a fresh sample."""

import logging
import math
import statistics
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from raydialog.analysis.timing import duration
from raydialog.sweeps.progress import Progress
from raydialog.sweeps.state import TrialReport
from raydialog.terminal import printable
from raydialog.training.step_metrics import Sample, StepRow

LIVE_HEARTBEAT = 2
"""The seconds between a trial's reports while the view is shown."""
SAMPLE_SECONDS = 8
"""How long a sample stays, so that it can be read."""
_POINTS, _RECENT, _MOST_TRIALS = 24, 10, 12
_SHORTEST_NAME, _SHORTEST_TREND = 16, 8
_BLOCKS, _ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.-~^"
_EXTRAS = ("kl", "entropy", "length")
_STYLES = {"running": "", "finished": "green", "stopped": "", "failed": "red", "waiting": "dim"}


class Trend:
    """A series of any length, as the means of a bounded number of equal stretches."""

    def __init__(self) -> None:
        self.means: list[float] = []
        self._stretch = self._in_last = 1

    def add(self, value: float) -> None:
        if self._in_last == self._stretch:
            if len(self.means) == 2 * _POINTS:
                self.means = [(a + b) / 2 for a, b in zip(*[iter(self.means)] * 2, strict=True)]
                self._stretch *= 2
            self.means.append(0.0)
            self._in_last = 0
        self._in_last += 1
        self.means[-1] += (value - self.means[-1]) / self._in_last

    def drawn(self, width: int, blocks: str = _BLOCKS) -> str:
        """From the least value to the greatest, in at most this many characters."""
        count, width = len(self.means), min(width, len(self.means))
        points = [
            statistics.fmean(self.means[place * count // width : (place + 1) * count // width])
            for place in range(width)
        ]
        low, spread = min(points), max(points) - min(points)
        top = 0 if math.isclose(low, low + spread) else (len(blocks) - 1) / spread
        return "".join(blocks[round((point - low) * top)] for point in points)


@dataclass
class _Trial:
    """What is shown of a running trial."""

    step: int = 0
    trends: dict[str, Trend] = field(default_factory=dict)
    recent: dict[str, deque[float]] = field(default_factory=dict)

    def add(self, row: StepRow) -> None:
        for name in ("reward", "loss", *_EXTRAS):
            if math.isfinite(value := row.get(name, math.nan)):
                self.recent.setdefault(name, deque(maxlen=_RECENT)).append(value)
                if name not in _EXTRAS:
                    self.trends.setdefault(name, Trend()).add(value)

    def mean(self, name: str) -> str:
        return (
            f"{statistics.fmean(self.recent[name]):#.3g}".rstrip(".") if name in self.recent else ""
        )


class LiveView:
    """Takes trials' reports on the driver's thread, and is drawn by rich on another."""

    def __init__(self, name: str, progress: Progress) -> None:
        self._name, self._progress, self._began = name, progress, time.monotonic()
        self._lock = threading.Lock()
        self._trials: dict[str, _Trial] = {}
        self._sample: tuple[str, int, Sequence[Sample]] | None = None
        self._sample_due = 0.0

    def report(self, report: TrialReport) -> None:
        with self._lock:
            trial = self._trials.setdefault(report.name, _Trial())
            for row in report.steps:
                trial.add(row)
            trial.step = report.step
            if report.sample and time.monotonic() >= self._sample_due:
                self._sample = report.name, report.step, report.sample
                self._sample_due = time.monotonic() + SAMPLE_SECONDS

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # The console leaves log lines unwrapped, which would apply here too.
        options = options.update(no_wrap=False, overflow="ellipsis", height=None)
        statuses = {name: each.status for name, each in list(self._progress.state.records.items())}
        room, lines = max(console.height - 2, 3), []
        with self._lock:
            running = [name for name, status in statuses.items() if status == "running"]
            self._trials = {name: self._trials.get(name, _Trial()) for name in running}
            parts = [self._headline(options.max_width), _counts(list(statuses.values()))]
            parts += self._table(options, min(_MOST_TRIALS, max(room // 2 - 3, 2)))
            for part in filter(None, parts):
                lines += console.render_lines(part, options, pad=False)
            for part in self._conversation(options.max_width, room - 1 - len(lines)):
                lines += console.render_lines(part, options, pad=False)
        for line in [[], *lines][:room]:
            yield from line
            yield Segment.line()

    def _headline(self, width: int) -> RenderableType:
        share, left = self._progress.estimate()
        words = f"{math.floor(100 * share)}%  {duration(time.monotonic() - self._began)}"
        words += f", about {duration(left)} left" if left else ""
        name = printable(self._name)[: width // 4]
        grid = Table.grid(padding=(0, 2))
        bar = ProgressBar(1, share, width=max(min(40, width - len(name) - 36), 4))
        grid.add_row(Text(name, "bold"), bar, _line(words))
        return grid

    def _table(self, options: ConsoleOptions, most: int) -> Iterator[RenderableType]:
        shown, state = dict(list(self._trials.items())[:most]), self._progress.state
        if not shown:
            return
        leads = {name: "reward" if "reward" in t.trends else "loss" for name, t in shown.items()}
        columns = {
            "trial": [printable(name) for name in shown],
            "step": [f"{t.step:,}/{state.schedules[n].last_step:,}" for n, t in shown.items()],
            "": [f"{leads[n]} {t.mean(leads[n])}" if t.trends else "" for n, t in shown.items()],
        }
        # Each column is two wider than its text, but for the last.
        spare = options.max_width + 2 - sum(_width(*column) for column in columns.items())
        longest = max(map(len, columns["trial"]))
        if spare + max(longest - _SHORTEST_NAME, 0) >= _SHORTEST_TREND + 2:
            width = min(max(spare - 2, _SHORTEST_TREND), _POINTS)
            blocks = _ASCII_BLOCKS if options.ascii_only else _BLOCKS
            columns["trend"] = [
                (t.trends[leads[n]].drawn(width, blocks) if t.trends else "").ljust(width)
                for n, t in shown.items()
            ]
            spare -= width + 2
        kept = max(longest + min(spare, 0), 6)  # A name's end has what tells it from the others.
        columns["trial"] = [n if len(n) <= kept else f"…{n[1 - kept :]}" for n in columns["trial"]]
        for name in _EXTRAS:
            cells = [trial.mean(name) for trial in shown.values()]
            if any(cells) and (spare := spare - _width(name, cells)) >= 0:
                columns[name] = cells
        table = Table.grid(padding=(0, 2))
        for name in columns:
            table.add_column(
                justify="left" if name in ("trial", "", "trend") else "right",
                style="cyan" if name == "trend" else "",
                no_wrap=True,
            )
        table.add_row(*(Text(name, "dim not bold default") for name in columns))
        for row in zip(*columns.values(), strict=True):
            table.add_row(*map(Text, row))
        yield Text(" ")
        yield table
        if hidden := len(self._trials) - len(shown):
            yield Text(f"and {hidden:,} more", "dim")

    def _conversation(self, width: int, room: int) -> Iterator[RenderableType]:
        """Replies to one prompt with their rewards, or the end of one played conversation."""
        if self._sample is None or (room := room - 2) < 2:
            return
        name, step, samples = self._sample
        title, messages = f"Sampled at step {step:,} of {printable(name)}", samples[0]["messages"]
        if self._progress.state.settings[name].partner:
            rows = [(each["role"], "", each["content"]) for each in messages[-10:]]
            rows = [*rows, ("reward", "bold", _reward(samples[0]))][-room:]
        else:
            rows = [(each["role"], "", each["content"]) for each in messages[-2:-1]]
            rows += [(_reward(s), "bold", s["messages"][-1]["content"]) for s in samples]
            rows = rows[:room]
        grid, label_width = Table.grid(padding=(0, 2)), max(len(row[0]) for row in rows)
        grid.add_column(justify="right", no_wrap=True)
        lines, text_width = min(room // len(rows), 3), max(width - label_width - 2, 4)
        for label, style, content in rows:
            wrapped = list(Text(printable(content) or "(empty)").wrap(Console(), text_width))
            if len(wrapped) > lines:  # Run the rest into the last line, which is then cut.
                wrapped[lines - 1 :] = [Text(" ").join(wrapped[lines - 1 :])]
                wrapped[-1].truncate(text_width, overflow="ellipsis")
            grid.add_row(Text(printable(label), style or "dim"), Text("\n").join(wrapped))
        yield Text(" ")
        yield _line(title, "dim")
        yield grid


def is_at_a_terminal() -> bool:
    return sys.stderr.isatty() and Console(stderr=True).is_interactive


@contextmanager
def showing(name: str, progress: Progress) -> Iterator[None]:
    """Keep the view at the foot of the terminal, with the log's lines above it."""
    view = LiveView(name, progress)
    progress.watchers.append(view.report)
    terminal, handlers = sys.stderr, logging.getLogger("raydialog").handlers
    ours = [h for h in handlers if isinstance(h, logging.StreamHandler) and h.stream is terminal]
    console = Console(file=terminal, soft_wrap=True, highlight=False, markup=False, emoji=False)
    shares_it = sys.stdout.isatty()
    with Live(
        view, console=console, refresh_per_second=1, transient=True, redirect_stdout=shares_it
    ):
        for handler in ours:
            handler.setStream(sys.stderr)  # Which is now rich's.
        try:
            yield
        finally:
            for handler in ours:
                handler.setStream(terminal)


def _counts(statuses: Sequence[str]) -> Text:
    counts = Counter(statuses)
    if len(statuses) == 1:
        return Text("starting", "dim") if counts["waiting"] else Text()
    parts = (Text(f"{counts[s]:,} {s}", style) for s, style in _STYLES.items() if counts[s])
    return Text(", ").join(parts)


def _line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")


def _width(header: str, cells: Sequence[str]) -> int:
    return max(len(header), *map(len, cells)) + 2


def _reward(sample: Sample) -> str:
    return "no score" if sample["reward"] is None else f"{sample['reward']:.3g}"
