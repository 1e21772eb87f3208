"""What a sweep says when it ends, as text for people and as plain data for programs."""

import math
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from raydialog.analysis import tables
from raydialog.analysis.answer import findings, headline, told
from raydialog.analysis.cautions import cautions, format_warning
from raydialog.analysis.comparisons import Comparison
from raydialog.analysis.conversations import Played, before_and_after
from raydialog.analysis.formats import Table, counted, metric_name
from raydialog.analysis.selection import SATURATION
from raydialog.analysis.status import VerdictStatus, VerdictWarning
from raydialog.analysis.sweeps import Setting
from raydialog.analysis.timing import time_spent
from raydialog.analysis.verdict import Analysis, Verdict
from raydialog.storage import Location
from raydialog.terminal import escaped, printable

WIDTH = 100


def summary(analysis: Analysis, page: Location | None = None) -> str:
    """Plain text for a terminal or a job's log. The answer comes last, where the eye falls."""
    blocks = ["\n".join(map(printable, describe(analysis)))]
    if any(setting.scored for setting in analysis.settings):
        blocks.append(_table(tables.settings_table(analysis), legend(analysis)))
    held_out = tables.held_out_table(analysis)
    if held_out.rows:
        blocks.append(_table(held_out, "Test split, which played no part in any choice:"))
    blocks.append(_sentences(time_spent(analysis.settings)))
    for verdict in told(analysis)[:1]:
        blocks += [_transcript(played) for pair in before_and_after(verdict)[:1] for played in pair]
    failed = [
        textwrap.shorten(f"Failed: {record.name}: {record.error}", 3 * WIDTH, placeholder=" ...")
        for sweep in analysis.sweeps
        for record in sweep.manifest.trials
        if record.status == "failed"
    ]
    rest = [f"The report lists the other {len(failed) - 5:,}."] if len(failed) > 5 else []
    blocks.append(_sentences(failed[:5] + rest))
    blocks.append(_sentences(f"Note: {caution}" for caution in cautions(analysis)))
    blocks += [_sentences([headline(verdict), *findings(verdict)]) for verdict in told(analysis)]
    paths = [f"Best model: {verdict.model.folder}" for verdict in told(analysis) if verdict.model]
    blocks.append("\n".join(map(escaped, [*paths, f"Report: {page}"] if page else paths)))
    return "\n\n".join(filter(None, blocks))


def as_plain_data(analysis: Analysis) -> dict[str, Any]:
    """The analysis as JSON holds it. Only settings on one scale have a best and a winner."""
    groups = [_plain_verdict(verdict) for verdict in analysis.verdicts]
    whole = groups[0] if len(groups) == 1 else dict.fromkeys(["best", "winner", "best_model"])
    warnings = [warning for verdict in analysis.verdicts for warning in verdict.warnings]
    return {
        "metric": analysis.metric,
        "status": VerdictStatus.DIFFERENT_SCALES.value,
        **whole,
        "warnings": list(map(_serialize_warning, [*warnings, *analysis.warnings])),
        "answer": [sentence for group in groups for sentence in group["answer"]],
        "comparisons": [_plain_comparison(c) for v in analysis.verdicts for c in v.comparisons],
        "groups": groups,
        "notes": cautions(analysis),
        "looks": analysis.look_count,
    }


def _plain_verdict(verdict: Verdict) -> dict[str, Any]:
    model = verdict.model
    return {
        "status": verdict.status.value,
        "warnings": list(map(_serialize_warning, verdict.warnings)),
        "best": _plain_setting(verdict.best),
        "winner": _plain_setting(verdict.winner),
        "best_model": model and {"folder": str(model.folder), "step": model.step},
        "answer": [headline(verdict), *findings(verdict)],
    }


def _serialize_warning(warning: VerdictWarning) -> dict[str, Any]:
    values = _replace_non_finite(warning.values)
    return {"kind": warning.kind.value, "message": format_warning(warning), "values": values}


def _replace_non_finite(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with None for NaN and infinity, which JSON lacks."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }


def _plain_setting(setting: Setting | None) -> dict[str, Any] | None:
    return None if setting is None else {"label": setting.label, "values": dict(setting.values)}


def _plain_comparison(test: Comparison) -> dict[str, Any]:
    mean, margin = test.difference.mean, test.difference.margin
    numbers = {"difference": mean, "low": mean - margin, "high": mean + margin}
    numbers |= {"p": test.p, "corrected_p": test.corrected_p}
    numbers |= dict(zip(("scored", "rival_scored"), test.scored_fractions, strict=True))
    return {
        "setting": _plain_setting(test.setting),
        "rival": _plain_setting(test.rival) or {"label": test.rival_label, "values": None},
        "metric": test.metric,
        "verdict": test.outcome.value,
        "withheld": test.withheld and test.withheld.value,
        **_replace_non_finite(numbers),
        "seeds": test.difference.seeds,
        "conversations": test.conversations,
    }


def describe(analysis: Analysis) -> list[str]:
    lines = []
    for sweep in analysis.sweeps:
        manifest = sweep.manifest
        corpus = manifest.corpus + (" (synthetic)" if manifest.synthetic else "")
        config = "" if manifest.name in ("custom", sweep.label) else f" (config {manifest.name})"
        lines.append(f"{sweep.label}: {counted(len(manifest.trials), 'trial')} on {corpus}{config}")
    return lines


def legend(analysis: Analysis) -> str:
    several = any(len(setting.scored) > 1 for setting in analysis.settings)
    spread = ": mean ± 95% interval over seeds" if several else ""
    best = f"of each trial's best saved model by {metric_name(analysis.metric)}"
    where = "where each trial's distinct-2 saturates" if analysis.metric == SATURATION else best
    is_ranked = any(len(verdict.settings) > 1 for verdict in analysis.verdicts)
    mark = " The best setting is marked." if is_ranked else ""
    return f"Validation, {where}{spread}.{mark} Arrows point the better way."


def _table(table: Table, title: str) -> str:
    most = tables.FEW_SETTINGS
    rest = f"\n  The report has all {len(table.rows):,} rows." if len(table.rows) > most else ""
    return f"{_sentences([title])}\n{table.head(most).text()}{rest}"


def _transcript(played: Played) -> str:
    turns = [f"  {turn['role']:<11}{printable(turn['content']):.300}" for turn in played.messages]
    shown = turns if len(turns) <= 12 else [*turns[:5], "  ...", *turns[-6:]]
    return "\n".join([f"{played.caption}:", *shown])


def _sentences(sentences: Iterable[str]) -> str:
    return "\n".join(
        textwrap.fill(printable(sentence), WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        for sentence in sentences
    )
