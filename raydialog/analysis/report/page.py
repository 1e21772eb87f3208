"""One page that works offline, with its figures and tables as files beside it."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import jinja2

from raydialog.analysis import answer, tables
from raydialog.analysis.cautions import format_warning
from raydialog.analysis.conversations import before_and_after
from raydialog.analysis.formats import Table, metric_name, number
from raydialog.analysis.report.galleries import MOST_POINTS, OUR_FILES, Gallery, galleries
from raydialog.analysis.report.latex import latex
from raydialog.analysis.report.opening import Opening, build_opening
from raydialog.analysis.report.provenance import (
    build_differences_table,
    build_provenance_table,
    describe_comparability,
    describe_experiment,
)
from raydialog.analysis.report.replies import side_by_side
from raydialog.analysis.report.terms import meaning
from raydialog.analysis.rerun import format_rerun_command, quote_argument, read_stored_settings
from raydialog.analysis.results import Folder
from raydialog.analysis.summary import describe, legend
from raydialog.analysis.timing import time_spent
from raydialog.analysis.verdict import Analysis, Verdict, reward_metric
from raydialog.errors import InputError
from raydialog.storage import Location

PAGE = "index.html"
_SIGNATURE = b'<meta name="generator" content="raydialog report">'
# The tables that only some reports have.
_OPTIONAL_TABLES = re.compile(r"(changes(-\d+)?|differences)\.(csv|md|tex)")
_ELSEWHERE = "name another folder with `raydialog report --to`"


@dataclass(frozen=True)
class NamedModel:
    """A model that the reader may want to use or to train again."""

    is_best: bool
    setting: str
    sweep: str
    path: str
    """From the sweep's folder, so that it holds when that is moved. A remote one's is its URI."""
    is_local: bool
    step: int
    can_be_exported: bool
    rerun: str | None


@dataclass(frozen=True)
class SweepHeader:
    title: str
    description: str
    """The `description` of the sweep's config."""
    experiment: Mapping[str, str]


def write_report(analysis: Analysis, to: Folder | None = None) -> Location:
    """Report on one sweep or compare several, and give the folder that holds index.html."""
    default = "report" if len(analysis.sweeps) == 1 else "comparison"
    folder = analysis.sweeps[0].out / default if to is None else Location.of(to)
    try:
        _check_is_ours(folder, is_reserved=to is None and default == "report")
    except OSError as error:
        raise InputError(f"{folder} can't hold the report: {error}") from error
    openings = [
        build_opening(verdict, f"changes-{index + 1}" if index else "changes")
        for index, verdict in enumerate(answer.told(analysis))
    ]
    drawn, every_table = galleries(analysis), _build_tables(analysis, openings)
    files = {PAGE: _render_page(analysis, openings, drawn, every_table).encode(errors="replace")}
    for table in every_table.values():
        files[f"tables/{table.name}.csv"] = table.csv().encode("utf-8-sig")
        files[f"tables/{table.name}.md"] = table.markdown().encode()
        files[f"tables/{table.name}.tex"] = latex(table).encode()
    for panel in (panel for gallery in drawn.values() for panel in gallery.panels):
        files[f"figures/{panel.name}.svg"] = panel.picture.svg
        files[f"figures/{panel.name}.png"] = panel.picture.png
    try:
        for name, content in files.items():
            (folder / name).write(content)
        for directory, pattern in (("figures", OUR_FILES), ("tables", _OPTIONAL_TABLES)):
            for name in (folder / directory).names():
                if pattern.fullmatch(name) and f"{directory}/{name}" not in files:
                    (folder / directory / name).delete()
    except OSError as error:
        raise InputError(f"can't write {folder}: {error}; {_ELSEWHERE}") from error
    return folder


def _check_is_ours(folder: Location, is_reserved: bool) -> None:
    """Refuse to overwrite anything but a report. A sweep's own `report` folder is always one."""
    page = folder / PAGE
    names = [PAGE] if is_reserved else [PAGE, "figures", "tables"]
    taken = [name for name in names if (folder / name).exists()]
    if taken and not (page.exists() and _SIGNATURE in page.read()):
        raise InputError(f"{folder / taken[0]} is not from a report: move it, or {_ELSEWHERE}")


def _build_tables(analysis: Analysis, openings: Sequence[Opening]) -> dict[str, Table]:
    """Return every table of the page by name. Each is exported as the page shows it."""
    comparisons, provenance = tables.comparisons_table(analysis), build_provenance_table(analysis)
    main_names = [metric_name(analysis.metric), metric_name(reward_metric(analysis.metric))]
    all_tables = [
        *(opening.table for opening in openings if opening.changes),
        tables.settings_table(analysis),
        tables.settings_table(analysis, shows_all=True),
        comparisons,
        replace(comparisons.where("metric", main_names), name="main-comparisons"),
        tables.held_out_table(analysis),
        tables.trials_table(analysis),
        tables.problems_table(analysis),
        tables.time_table(analysis),
        provenance,
        *([build_differences_table(provenance)] if len(analysis.sweeps) > 1 else []),
    ]
    return {table.name: table for table in all_tables}


def _models(verdict: Verdict) -> Iterator[NamedModel]:
    """The best model and, where that is a control's, the best of the others."""
    for setting in filter(None, dict.fromkeys([verdict.best, verdict.subject])):
        trial = verdict.whole_trial_of(setting)
        if not (trial and trial.model):
            continue
        sweep, folder = setting.sweep, trial.model.folder
        settings = read_stored_settings(sweep, trial.record.name)
        yield NamedModel(
            is_best=setting is verdict.best,
            setting=setting.label if setting.values else "",
            sweep=sweep.out.name,
            path=folder.path.removeprefix(f"{sweep.out.path}/") if folder.is_local else folder.uri,
            is_local=folder.is_local,
            step=trial.model.step,
            can_be_exported=bool(settings and settings.policy.model),
            rerun=format_rerun_command(settings) if settings else None,
        )


def _describe_sweeps(analysis: Analysis) -> Iterator[SweepHeader]:
    subjects = [verdict.subject for verdict in analysis.verdicts if verdict.subject]
    for sweep, title in zip(analysis.sweeps, describe(analysis), strict=True):
        setting = next((s for s in [*subjects, *analysis.settings] if s.sweep is sweep), None)
        experiment = describe_experiment(setting) if setting else {}
        yield SweepHeader(title, sweep.manifest.description, experiment)


def _interleave[Item](sequences: Iterable[Sequence[Item]]) -> list[Item]:
    """Merge `sequences` round-robin, so that the first visible items come from each of them."""
    return [item for items in zip_longest(*sequences) for item in items if item is not None]


def _render_page(
    analysis: Analysis,
    openings: Sequence[Opening],
    drawn: Mapping[str, Gallery],
    tables_by_name: Mapping[str, Table],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raydialog.analysis.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["quoted"] = quote_argument
    environment.filters["number"] = number
    told = answer.told(analysis)
    return environment.get_template("report.html").render(
        analysis=analysis,
        headers=list(_describe_sweeps(analysis)),
        comparability=describe_comparability(analysis),
        openings=openings,
        warnings=[(warning.kind, format_warning(warning)) for warning in analysis.warnings],
        samples=_interleave(map(side_by_side, told)),
        played=_interleave(map(before_and_after, told)),
        galleries=drawn,
        most_points=MOST_POINTS,
        models=[model for verdict in told for model in _models(verdict)],
        legend=legend(analysis),
        tables=tables_by_name,
        meanings={tables.with_arrow(name): meaning(name) for name in tables.all_metrics(analysis)},
        time_spent=time_spent(analysis.settings),
    )
