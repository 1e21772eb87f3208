"""The tables of the closing summary, the report and a study."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from raydialog.analysis.comparisons import START, Comparison, on_one_scale
from raydialog.analysis.formats import Cell, Column, Table, decimals, metric_name
from raydialog.analysis.results import TEST_RESULTS, read_table
from raydialog.analysis.selection import ranked, sign
from raydialog.analysis.statistics import LEVEL, Estimate, estimate, holm
from raydialog.analysis.status import VerdictStatus
from raydialog.analysis.sweeps import Setting, numeric_columns, show, show_key
from raydialog.analysis.timing import seconds
from raydialog.analysis.verdict import Analysis, main_metrics
from raydialog.errors import InputError
from raydialog.evaluation.metrics import REFERENCE_REWARD, TRUNCATED, UNSCORED
from raydialog.evaluation.study import Tally
from raydialog.training.trial_folder import LAST

OTHER_METRICS = (
    *("bleu", "distinct1", "distinct_responses", "unseen_bigrams"),
    *("word_repeats", "length", "kl", "reply_kl", "turns", TRUNCATED),
)
# Up to this many settings stay in the order of their values; more are put best first.
FEW_SETTINGS = 20
NOTE = "note/"
"""The prefix of the columns with the means of a partner's notes."""

SeedScores = Sequence[Mapping[str, float]]
"""Each seed's scores, by column."""


def measured(settings: Sequence[Setting], metrics: Iterable[str]) -> list[str]:
    """Those of the metrics that have a value somewhere."""
    trials = [trial for setting in settings for trial in setting.trials]
    return [
        metric
        for metric in dict.fromkeys(metrics)
        if any(metric in t.scores and metric not in t.history for t in trials)
        or any(np.isfinite(trial.column(metric)).any() for trial in trials)
    ]


def all_metrics(analysis: Analysis) -> list[str]:
    settings = analysis.settings
    columns = {name for setting in settings for trial in setting.trials for name in trial.history}
    parts = sorted(name for name in columns if name.startswith(("reward/", NOTE)))
    return measured(settings, [analysis.metric, *main_metrics(settings), *OTHER_METRICS, *parts])


def settings_table(analysis: Analysis, shows_all: bool = False) -> Table:
    """Each setting's mean and interval over seeds, at the evaluation its trials are judged by."""
    settings, names = _in_order(analysis), all_metrics(analysis)
    shown = names if shows_all else [analysis.metric, *main_metrics(settings)]
    keys = list(dict.fromkeys(key for setting in settings for key in setting.values))
    all_count = all(len(setting.scored) == len(setting.trials) for setting in settings)
    seed_scores = [[trial.scores for trial in setting.scored] for setting in settings]
    context_columns, context_cells = _build_reward_context(seed_scores, names, shown)
    columns = [
        *(Column(key, show_key(key)) for key in keys),
        Column("seeds", "seeds" if all_count else "usable seeds", 0),
        Column("trials", "all seeds", 0, csv_only=all_count),
        *_metric_columns(["step", "epoch"], ["step", *["epoch"] * shows_all]),
        *_metric_columns(names, shown, settings),
        *context_columns,
    ]
    rows: list[list[Cell]] = [
        [
            *(_value(setting, key) for key in keys),
            len(setting.scored),
            len(setting.trials),
            setting.estimate("step").mean,
            setting.estimate("epoch").mean,
            *map(setting.estimate, names),
            *cells,
        ]
        for setting, cells in zip(settings, context_cells, strict=True)
    ]
    best = {verdict.best for verdict in analysis.verdicts if len(verdict.settings) > 1}
    marked = frozenset(index for index, setting in enumerate(settings) if setting in best)
    return Table("metrics" if shows_all else "settings", columns, rows, marked, labels=len(keys))


def comparisons_table(analysis: Analysis) -> Table:
    """Return every comparison. One whose test is withheld has the reason, and no probabilities."""
    indices = {setting: index for index, setting in enumerate(_in_order(analysis))}
    tests = [test for verdict in analysis.verdicts for test in verdict.comparisons]
    tests = [test for test in tests if test.withheld is not VerdictStatus.SAME_MODEL]
    tests.sort(key=lambda c: (c.metric != analysis.metric, c.metric, indices[c.setting]))
    is_fully_scored = not any(fraction < 1 for test in tests for fraction in test.scored_fractions)
    columns = [
        Column("metric", "metric"),
        Column("setting", "setting"),
        Column("control", "against"),
        Column("verdict", "verdict"),
        Column("difference", "difference", 3, signed=True),
        Column("probability_of_improvement", "P(improves)", 2),
        Column("raw_p", "p", 3),
        Column("corrected_p", "corrected p", 3),
        Column("seeds", "seeds", 0),
        Column("conversations", "conversations", 0, csv_only=True),
        Column("scored", "scored", 0, csv_only=is_fully_scored, is_percentage=True),
        Column("rival_scored", "rival scored", 0, csv_only=is_fully_scored, is_percentage=True),
    ]
    rows: list[list[Cell]] = [
        [
            *(metric_name(c.metric), c.setting.label, c.rival_label),
            *(format_outcome(c), c.difference),
            c.improvement if c.difference.seeds > 1 and not c.withheld else np.nan,
            *(c.p, c.corrected_p, c.difference.seeds, c.conversations, *c.scored_fractions),
        ]
        for c in tests
    ]
    marked = frozenset(index for index, test in enumerate(tests) if test.beyond_noise)
    return Table("comparisons", columns, rows, marked, labels=2)


def format_outcome(test: Comparison) -> str:
    """Return the label of `test.outcome`, with the reason if the test is withheld."""
    reason = f": {test.withheld.replace('_', ' ')}" if test.withheld else ""
    return test.outcome.label + reason


def held_out_table(analysis: Analysis) -> Table:
    """Return the test scores of the featured settings, each below its own starting model."""
    settings = _get_tested_settings(analysis)
    labelled_scores = [(label, seeds) for label, seeds in _list_test_scores(settings) if seeds]
    seed_scores = [seeds for _, seeds in labelled_scores]
    displayed = main_metrics(analysis.settings)
    names = [
        name
        for name in all_metrics(analysis)
        if any(estimate_column(seeds, name).seeds for seeds in seed_scores)
    ]
    context_columns, context_cells = _build_reward_context(seed_scores, names, displayed)
    rows: list[list[Cell]] = [
        [label, len(seeds), *(estimate_column(seeds, name) for name in names), *cells]
        for (label, seeds), cells in zip(labelled_scores, context_cells, strict=True)
    ]
    columns = [Column("setting", "setting"), Column("seeds", "seeds", 0)]
    columns += [*_metric_columns(names, displayed, settings), *context_columns]
    return Table("test", columns, rows)


def _get_tested_settings(analysis: Analysis) -> list[Setting]:
    """Return the featured settings, and the best one of each sweep that has none among them."""
    settings = [setting for verdict in analysis.verdicts for setting in verdict.featured]
    for verdict in analysis.verdicts:
        for setting in verdict.ranking:
            if all(setting.sweep is not other.sweep for other in settings):
                settings.append(setting)
    return settings


def _list_test_scores(settings: Sequence[Setting]) -> Iterator[tuple[str, SeedScores]]:
    """Yield the label and the scores of each row of the test table."""
    starts = [get_test_scores(setting, at_start=True) for setting in settings]
    # repr, because a NaN score is not equal to itself.
    has_one_start = (
        len({(s.sweep.label, repr(start)) for s, start in zip(settings, starts, strict=True)}) == 1
    )
    for index, (setting, start) in enumerate(zip(settings, starts, strict=True)):
        is_untrained = setting.is_at_start and bool(start)
        if not (has_one_start and index):
            yield START if has_one_start else f"the start of {setting.label}", start
        if is_untrained:
            label = f"the last model of {setting.label}" if setting.values else "the last model"
            yield label, _get_last_test_scores(setting)
        if not is_untrained or len(settings) > 1:
            scores = get_test_scores(setting) or _stored_test_scores(setting)
            yield setting.label if setting.values else "the saved model", scores


def get_test_scores(setting: Setting, at_start: bool = False) -> SeedScores:
    """Return each seed's test means, for its selected model or with `at_start` its first one."""
    return [means for trial in setting.trials if (means := trial.get_test_means(at_start))]


def _get_last_test_scores(setting: Setting) -> SeedScores:
    trials = [
        replace(trial, model=model)
        for trial in setting.scored
        for model in trial.models.values()
        if model.folder.name == LAST
    ]
    return get_test_scores(replace(setting, trials=trials))


def estimate_column(seeds: SeedScores, name: str) -> Estimate:
    """Return the mean and interval of the column `name` over `seeds`."""
    return estimate([scores.get(name, math.nan) for scores in seeds])


def _build_reward_context(
    rows: Sequence[SeedScores], metrics: Sequence[str], displayed: Container[str]
) -> tuple[list[Column], list[list[float]]]:
    """Return the columns that qualify the rewards, and their cells for each of `rows`.

    They are the references' own reward where it exists, and the scored fraction of each of
    `metrics` that has an unscored response. The fraction is displayed if its metric is.
    """
    columns, values = [], []
    references = [estimate_column(seeds, REFERENCE_REWARD).mean for seeds in rows]
    if np.isfinite(references).any():
        columns += _metric_columns([REFERENCE_REWARD], [REFERENCE_REWARD])
        values.append(references)
    for metric in metrics:
        fractions = [1 - estimate_column(seeds, UNSCORED + metric).mean for seeds in rows]
        if any(fraction < 1 for fraction in fractions):
            title, is_hidden = f"{metric_name(metric)}: scored", metric not in displayed
            columns.append(
                Column(f"scored/{metric}", title, 0, csv_only=is_hidden, is_percentage=True)
            )
            values.append(fractions)
    return columns, [[column[index] for column in values] for index in range(len(rows))]


def _stored_test_scores(setting: Setting) -> list[Mapping[str, float]]:
    """The test scores of a sweep of format 1, which has them only for the whole split."""
    file = setting.sweep.out / TEST_RESULTS
    if setting.sweep.manifest.format > 1 or not file.exists():
        return []
    table = read_table(file)
    numbers = numeric_columns(table, but=())
    own = {(trial.record.name, trial.score("step")) for trial in setting.scored}
    return [
        {name: numbers[name][row] for name in numbers}
        for row, trial in enumerate(table["trial"].to_pylist())
        if (trial, numbers["step"][row]) in own
    ]


def trials_table(analysis: Analysis) -> Table:
    names = ["step", "epoch", *all_metrics(analysis)]
    columns = [Column(key, key) for key in ("trial", "setting", "seed", "status")]
    rows: list[list[Cell]] = [
        [t.record.name, setting.label, show(t.seed), t.record.status, *map(t.score, names)]
        for setting in analysis.settings
        for t in setting.trials
    ]
    return Table("trials", columns + _metric_columns(names, names), rows)


def problems_table(analysis: Analysis) -> Table:
    """Trials that failed, then those that collapsed."""
    failed, collapsed = [], []
    for setting in analysis.settings:
        for trial in setting.trials:
            who = [trial.record.name, setting.label]
            if trial.record.status == "failed":
                failed.append([*who, f"failed: {trial.record.error or 'no reason was recorded'}"])
            if (epoch := trial.collapse_epoch) is not None:
                kept = "" if trial.scores else ", and it has no checkpoint that counts"
                collapsed.append([*who, f"collapsed at epoch {epoch:.3g}{kept}"])
    columns = [Column(key, key) for key in ("trial", "setting", "problem")]
    return Table("problems", columns, failed + collapsed)


def time_table(analysis: Analysis) -> Table:
    titles = {"train": "training", "sample": "sampling", "score": "scoring"}
    titles |= {"learn": "learning", "wait": "waiting"}
    columns = [
        Column("setting", "setting"),
        *(Column(f"{stage}_seconds", f"{title}, s", 1) for stage, title in titles.items()),
        Column("pairs_per_second", "pairs a second", 1),
    ]
    rows: list[list[Cell]] = [
        [setting.label, *(getattr(spent, stage) for stage in titles), spent.pairs / spent.train]
        for setting in _in_order(analysis)
        if (spent := seconds([setting])).train
    ]
    return Table("time", columns, rows)


def _in_order(analysis: Analysis) -> list[Setting]:
    if len(analysis.settings) <= FEW_SETTINGS:
        return analysis.settings
    order: list[Setting | None] = []
    for verdict in analysis.verdicts:
        order += [*verdict.featured, *ranked(verdict.settings, analysis.metric)]
    return [setting for setting in dict.fromkeys([*order, *analysis.settings]) if setting]


def _value(setting: Setting, key: str) -> str:
    known = {**setting.full, **setting.values}
    return show(known[key]) if key in known else ""


def _metric_columns(
    metrics: Iterable[str], shown: Container[str], settings: Sequence[Setting] = ()
) -> list[Column]:
    """Return a column for each of `metrics`. It has a best value if `settings` share its scale."""

    def get_column_direction(metric: str) -> int:
        is_comparable = settings and all(on_one_scale(settings[0], s, metric) for s in settings)
        return _get_direction(metric) if is_comparable else 0

    return [
        Column(
            metric,
            with_arrow(metric),
            decimals(metric),
            csv_only=metric not in shown,
            direction=get_column_direction(metric),
        )
        for metric in metrics
    ]


def _get_direction(metric: str) -> int:
    """Return 1 if higher values of `metric` are better, -1 if lower ones are, and 0 if neither."""
    try:
        return sign(metric)
    except InputError:
        return 0


def with_arrow(metric: str) -> str:
    """A metric's name, with an arrow that points the better way if there is one."""
    return metric_name(metric) + {1: " ↑", -1: " ↓", 0: ""}[_get_direction(metric)]


def study_table(outcomes: Mapping[str, Tally]) -> Table:
    columns = [
        Column("question", "question"),
        *(Column(key, key, 0) for key in ("wins", "losses", "ties")),
        Column("kappa", "kappa", 2),
        Column("contexts", "contexts won:lost", 0),
        Column("sign_p", "sign test p", 3),
        Column("verdict", "verdict"),
    ]
    rows: list[list[Cell]] = []
    corrected = holm([outcome.p for outcome in outcomes.values()])
    for (question, outcome), p in zip(outcomes.items(), corrected, strict=True):
        counts = outcome.wins, outcome.losses, outcome.ties
        side = "first" if outcome.contexts_won > outcome.contexts_lost else "second"
        rows.append(
            [
                question,
                *(f"{count} ({count / max(sum(counts), 1):.0%})" for count in counts),
                math.nan if outcome.kappa is None else outcome.kappa,
                f"{outcome.contexts_won}:{outcome.contexts_lost}",
                outcome.p,
                f"the {side} is better" if p <= LEVEL else "no clear difference",
            ]
        )
    return Table("study", columns, rows)
