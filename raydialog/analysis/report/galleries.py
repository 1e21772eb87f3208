"""Which figures the report has, and the curves that they show."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from raydialog.analysis.comparisons import on_one_scale
from raydialog.analysis.formats import metric_name
from raydialog.analysis.report import figures
from raydialog.analysis.report.figures import Curves, Line, Picture
from raydialog.analysis.report.terms import STEP_METRICS, kind_of, meaning, step_title_and_meaning
from raydialog.analysis.results import STEPS, read_table
from raydialog.analysis.selection import SATURATION, ranked
from raydialog.analysis.sweeps import ALPHA, Setting, Sweep, TrialHistory, numeric_columns
from raydialog.analysis.tables import all_metrics, with_arrow
from raydialog.analysis.verdict import Analysis, Verdict, reward_metric
from raydialog.errors import InputError
from raydialog.evaluation.metrics import CHECK, DIRECTIONS, HELD_OUT

log = logging.getLogger(__name__)

REPLY_KL = "reply_kl"
MOST_POINTS = 100
"""A curve over more training steps than this is drawn from means over equal stretches of them."""
MOST_PANELS = 30
# What matters most comes first. The last three are there for the papers' figures.
_EVALUATED = (
    *("sampled_reward", CHECK, HELD_OUT, "reward", "nll", "bleu2", "distinct2", "length", "turns"),
    *(REPLY_KL, "reward/", "note/", "distinct1", "unseen_bigrams", "word_repeats"),
)
_KINDS = [*DIRECTIONS, *_EVALUATED, *STEP_METRICS, SATURATION]
OUR_FILES = re.compile(
    rf"(epoch|step|kl|alpha|diversity)-({'|'.join(_KINDS).replace('/', '-.+')})"
    r"(\.scale-\d+)?\.(svg|png)"
)
# The evaluation metric whose scale each kind of step metric shares. Other kinds share any axes.
_STEP_SCALES = {"reward/": "reward", "mle_loss": "nll"} | dict.fromkeys(
    ("reward", "reward_std"), "sampled_reward"
)


@dataclass(frozen=True)
class Panel:
    name: str
    """Its files' name, without the ending."""
    caption: str
    picture: Picture


@dataclass(frozen=True)
class Gallery:
    """The figures of one section of the page."""

    lines: Sequence[Line]
    panels: Sequence[Panel]
    constant: Mapping[str, float] = field(default_factory=dict)
    """The metrics that have no figure because they never changed, by title."""


def galleries(analysis: Analysis) -> dict[str, Gallery]:
    lines = figures.lines_of(_leading(analysis.verdicts, len(figures.COLOURS)))
    measured, reward = all_metrics(analysis), reward_metric(analysis.metric)
    first = [name for name in (reward, analysis.metric) if name in measured and name != SATURATION]
    metrics = list(dict.fromkeys([*first, *_in_order(measured, _EVALUATED)]))
    curves = _evaluation_curves(lines, metrics)
    drawn, constant = _varying(curves, metrics)
    pretraining_ends = _find_pretraining_ends(curves)

    def draw_over_epochs(name: str) -> Iterator[Panel]:
        return _draw_panels(
            f"epoch-{name}",
            meaning(name),
            _group_curves(curves, [name], [name]),
            lambda group: figures.over_time(group, name, with_arrow(name), pretraining_ends),
        )

    def draw_path(file_name: str, x: str, y: str, caption: str) -> Iterator[Panel]:
        groups = _group_curves(curves, [x, y], [x, y]) if {x, y} <= set(drawn) else []
        return _draw_panels(
            file_name, caption, groups, lambda group: figures.one_against_another(group, x, y)
        )

    def draw_against_alpha(name: str) -> Iterator[Panel]:
        groups = _group_by_scale(by_alpha, [name])
        return _draw_panels(
            f"alpha-{name}", meaning(name), groups, lambda group: figures.against_alpha(group, name)
        )

    by_alpha = _alpha_lines(analysis)
    judged = [*[SATURATION] * (analysis.metric == SATURATION), *drawn] if by_alpha else []
    against_kl = ["sampled_reward", *(name for name in drawn if name.startswith(CHECK))]
    # With a partner, the correct replies may all be alike.
    against_diversity = [] if "turns" in measured else ["nll", "bleu2"]
    kl_panels = (draw_path(f"kl-{y}", REPLY_KL, y, meaning(y)) for y in against_kl)
    diversity_panels = (
        draw_path(f"diversity-{x}", x, "distinct2", meaning(x)) for x in against_diversity
    )
    never_changed = {metric_name(name): value for name, value in constant.items()}
    return {
        "epochs": Gallery(lines, list(chain(*map(draw_over_epochs, drawn))), never_changed),
        "steps": _over_steps(analysis.sweeps, lines),
        "kl": Gallery(lines, list(chain(*kl_panels))),
        "alpha": Gallery(by_alpha, list(chain(*map(draw_against_alpha, judged)))),
        "diversity": Gallery(lines, list(chain(*diversity_panels))),
    }


def _draw_panels[Group](
    name: str, caption: str, groups: Sequence[Group], draw: Callable[[Group], Picture]
) -> Iterator[Panel]:
    """Yield a panel for each of `groups`, which are the lines that share a scale."""
    file_name = re.sub(r"[^\w-]", "-", name)[:100]
    for index, group in enumerate(groups):
        suffix = f".scale-{index + 1}" if index else ""
        note = f". Scale {index + 1} of {len(groups)}" if len(groups) > 1 else ""
        yield Panel(file_name + suffix, caption + note, draw(group))


def _group_by_scale(lines: Sequence[Line], metrics: Sequence[str]) -> list[list[Line]]:
    """Partition `lines` so that each of `metrics` is on one scale within a group."""
    groups: list[list[Line]] = []
    for line in lines:
        for group in groups:
            if all(on_one_scale(group[0].settings[0], line.settings[0], m) for m in metrics):
                group.append(line)
                break
        else:
            groups.append([line])
    return groups


def _group_curves(
    curves: Curves, columns: Sequence[str], scale_metrics: Sequence[str]
) -> list[Curves]:
    """Group the `curves` that have a point in `columns` by the scale of `scale_metrics`."""
    means = [(column, "mean") for column in columns]
    visible = [(line, curve) for line, curve in curves if len(curve[means].dropna())]
    groups = _group_by_scale([line for line, _ in visible], scale_metrics)
    return [[(line, curve) for line, curve in visible if line in group] for group in groups]


def _in_order(columns: Sequence[str], kinds: Sequence[str]) -> list[str]:
    return [name for kind in kinds for name in columns if kind_of(name) == kind]


def _leading(verdicts: Sequence[Verdict], most: int) -> list[Setting]:
    """The best settings and their controls, then the runners-up, kept in the table's order."""
    settings = [setting for verdict in verdicts for setting in verdict.settings]
    order = [
        *(setting for verdict in verdicts for setting in verdict.featured),
        *(setting for verdict in verdicts for setting in ranked(verdict.settings, verdict.metric)),
        *(s for s in settings if any(t.record.status != "waiting" for t in s.trials)),
    ]
    kept = list(dict.fromkeys(filter(None, order)))[:most]
    return [setting for setting in settings if setting in kept]


def _alpha_lines(analysis: Analysis) -> list[Line]:
    """A line through the settings that differ only in α, for the leading few such groups."""
    groups: dict[str, list[Setting]] = {}
    for verdict in analysis.verdicts:
        for setting in dict.fromkeys(
            [*ranked(verdict.settings, verdict.metric), *verdict.settings]
        ):
            if setting.scored and isinstance(setting.full.get(ALPHA), int | float):
                groups.setdefault(setting.label_without_alpha, []).append(setting)
    several = [(label, group) for label, group in groups.items() if len(group) > 1]
    return [
        Line(label, colour, group)
        for (label, group), colour in zip(several[:4], figures.COLOURS, strict=False)
    ]


def _drawn_trials(line: Line) -> Sequence[TrialHistory]:
    """Failed trials are left out, unless all did: their curves may then show why."""
    trials = line.settings[0].trials
    return [trial for trial in trials if trial.record.status != "failed"] or trials


def _over_seeds(rows: pd.DataFrame, time: str) -> pd.DataFrame:
    return rows.where(np.isfinite(rows)).groupby(time).agg(["mean", "min", "max"])


def _varying(curves: Curves, metrics: Sequence[str]) -> tuple[list[str], dict[str, float]]:
    """The metrics that are worth a figure, and the one value of each that never changed."""
    varying, constant = [], {}
    for metric in metrics if curves else ():
        every = pd.concat(curve[metric] for _, curve in curves)
        low, high = every["min"].min(), every["max"].max()
        if np.isclose(low, high, rtol=1e-12, atol=0):
            constant[metric] = float(low)
        elif low < high:
            varying.append(metric)
    return varying[:MOST_PANELS], constant


def _evaluation_curves(lines: Sequence[Line], metrics: Sequence[str]) -> Curves:
    trials = [trial for line in lines for trial in _drawn_trials(line)]
    time = "epoch" if any((trial.column("epoch") >= 1).any() for trial in trials) else "step"

    def rows(line: Line) -> pd.DataFrame:
        names, own = (time, "collapsed", *metrics), _drawn_trials(line)
        return pd.DataFrame({n: np.concatenate([t.column(n) for t in own]) for n in names})

    return [(line, _over_seeds(rows(line), time)) for line in lines]


def _find_pretraining_ends(curves: Curves) -> dict[str, float]:
    """Return the time at which the reward starts, by colour, for the lines with pre-training."""
    return {
        line.colour: float(trial.column(curve.index.name)[trial.column("step") == step][0])
        for line, curve in curves
        for trial in _drawn_trials(line)
        if (step := trial.step_before_reward) and step < trial.column("step")[-1]
    }


def _over_steps(sweeps: Sequence[Sweep], lines: Sequence[Line]) -> Gallery:
    tables = {str(sweep.out): _read_steps(sweep) for sweep in sweeps}
    means = [
        (line, _means_over_steps(tables[str(line.settings[0].sweep.out)], line)) for line in lines
    ]
    found = list(dict.fromkeys(name for _, rows in means for name in rows.columns))
    metrics = _in_order(found, list(STEP_METRICS))
    curves = [
        (line, _over_seeds(rows.reindex(columns=["step", *metrics]).astype(float), "step"))
        for line, rows in means
        if metrics
    ]
    drawn, constant = _varying(curves, metrics)
    pretraining_ends = _find_pretraining_ends(curves)

    def draw_over_steps(metric: str) -> Iterator[Panel]:
        title, caption = step_title_and_meaning(metric)
        scale_metric = _STEP_SCALES.get(kind_of(metric))
        return _draw_panels(
            f"step-{metric}",
            caption,
            _group_curves(curves, [metric], [scale_metric] if scale_metric else []),
            lambda group: figures.over_time(group, metric, title, pretraining_ends),
        )

    panels = list(chain(*map(draw_over_steps, drawn)))
    return Gallery(lines, panels, {step_title_and_meaning(k)[0]: v for k, v in constant.items()})


def _read_steps(sweep: Sweep) -> pa.Table | None:
    try:
        return read_table(sweep.out / STEPS) if (sweep.out / STEPS).exists() else None
    except InputError as error:
        log.warning("The report has no curves over steps: %s", error)
        return None


def _means_over_steps(table: pa.Table | None, line: Line) -> pd.DataFrame:
    """A row for each of the line's trials and each stretch of steps, at the stretch's middle."""
    if table is None or not len(table):
        return pd.DataFrame()
    names = pa.array([trial.record.name for trial in _drawn_trials(line)])
    seeds = pc.index_in(table["trial"].cast(pa.string()), value_set=names)
    own = table.select([name for name in table.column_names if kind_of(name) in STEP_METRICS])
    own = own.append_column("step", table["step"]).append_column("seed", seeds)
    rows = pd.DataFrame(numeric_columns(own.filter(seeds.is_valid()), but=()), copy=False)
    if rows.empty:
        return pd.DataFrame()
    width = max(np.ceil(rows["step"].max() / MOST_POINTS), 1)
    stretch = (rows["step"] - 1) // width
    means = rows.groupby([rows["seed"].to_numpy(), stretch.to_numpy()]).mean()
    # Seeds that stopped at different steps must still share their points.
    return means.assign(step=means["step"].groupby(level=1).transform("max"))
