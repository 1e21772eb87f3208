"""Commands that judge models: `report` on sweeps, and `study` with human raters."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raydialog.cli.sweeps import Json
from raydialog.terminal import printable

if TYPE_CHECKING:
    from raydialog.evaluation.study import Key

study_app = typer.Typer(
    help="Have people compare two models' responses, blind.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def report(
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Each sweep's --out.")],
    by: Annotated[str | None, typer.Option(metavar="METRIC", help="What to rank by.")] = None,
    to: Annotated[str | None, typer.Option(metavar="DIR", help="Where to write.")] = None,
    as_json: Json = False,
) -> None:
    """Say whether the reward helped and which setting is best, and write a page about it.

    --by is a metric, or 'saturation' of distinct-2; by default, what chose the saved models. The
    page goes to DIR/report, or the first DIR/comparison for several. With --json it needs --to.
    """
    from raydialog.analysis.summary import as_plain_data, summary
    from raydialog.analysis.verdict import analyse

    analysis, page = analyse(folders, by), None
    analysis.record_look()
    if to or not as_json:
        from raydialog.analysis.report.page import PAGE, write_report  # Its figures take seconds.

        page = write_report(analysis, to) / PAGE
    print(json.dumps(as_plain_data(analysis), indent=1) if as_json else summary(analysis, page))


@study_app.command()
def make(
    first: Annotated[Path, typer.Argument(help="Responses, as `raydialog generate` writes them.")],
    second: Annotated[Path, typer.Argument(help="Another model's, to the same contexts.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the pages and the key.")],
    contexts: Annotated[int, typer.Option(min=1, help="How many to draw.")] = 100,
    per_page: Annotated[int, typer.Option(min=1, help="Contexts on one page.")] = 25,
    raters: Annotated[int, typer.Option(min=1, max=100, help="Raters of each context.")] = 3,
    seed: Annotated[int | None, typer.Option(help="Repeats a draw; random by default.")] = None,
) -> None:
    """Draw contexts, and write a page for each rater."""
    from raydialog.evaluation.study import KEY, make_study

    key = make_study(first, second, out, contexts, per_page, raters, seed)
    pages, secret, answers = (printable(str(out / name)) for name in ("pages", KEY, "answers"))
    drawn = {item.context for items in key.pages.values() for item in items}
    print(f"{_identical(key)} Contexts drawn: {len(drawn):,}.")
    print(f"Pages: {len(key.pages)} in {pages}. Give the pages of a set to different people.")
    print(f"Keep {secret} from them.")
    print(f"Put the files that they return in {answers}, then run `raydialog study score`.")


@study_app.command()
def score(
    study: Annotated[Path, typer.Argument(metavar="DIR", help="The --out of `study make`.")],
    answers: Annotated[
        list[Path] | None,
        typer.Argument(help="Files that raters saved, or folders of them. By default DIR/answers."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Count wins, losses and ties, with Cohen's kappa and a sign test."""
    from raydialog.analysis.tables import study_table
    from raydialog.evaluation.study import read_key, score_study

    key = read_key(study)
    outcomes = score_study(key, answers or [study / "answers"])
    if as_json:
        by_question = {question: asdict(outcome) for question, outcome in outcomes.items()}
        about = key.model_dump(include={"first", "second", "shared", "identical"})
        print(json.dumps(about | by_question))
    else:
        print(f"A win is a rating for {key.first!r} over {key.second!r}.")
        print(_identical(key))
        print(study_table(outcomes).text())


def _identical(key: "Key") -> str:
    if key.identical is None:
        return "This key doesn't record identical responses, so any that were shown are scored."
    return f"Identical responses, which are not rated: {key.identical:,} of {key.shared:,} pairs."
