"""Commands for corpora: `data` shows what was understood of one, and `fetch` downloads one."""

import json
import logging
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from raydialog.cli.sweeps import Json, Overrides
from raydialog.terminal import printable, text_table

if TYPE_CHECKING:
    from raydialog.data.summary import Sample, SplitSummary

log = logging.getLogger(__name__)


def data(
    path: Annotated[str, typer.Argument(help="A named corpus, file, folder or hf:OWNER/NAME.")],
    overrides: Overrides = None,
    tokens: Annotated[Literal["words", "bpe"] | None, typer.Option(help="As data.tokens.")] = None,
    vocabulary: Annotated[int | None, typer.Option(min=1, help="As data.vocabulary.")] = None,
    max_context: Annotated[int | None, typer.Option(min=1, help="As data.max_context.")] = None,
    max_response: Annotated[int | None, typer.Option(min=1, help="As data.max_response.")] = None,
    samples: Annotated[int, typer.Option(min=0, help="Training pairs to show.")] = 3,
    as_json: Json = False,
) -> None:
    """Show what was understood of a corpus: counts, lengths and sample pairs.

    With policy.model=NAME, that is in the model's tokens, and with the exact text that it sees.
    """
    from raydialog.config.loading import load_experiment
    from raydialog.data.example import SPLITS
    from raydialog.data.summary import sample_pairs, summarise
    from raydialog.training.task import Tasks

    options: dict[str, object] = {"path": path, "tokens": tokens, "vocabulary": vocabulary}
    options |= {"max_context": max_context, "max_response": max_response}
    given = {key: value for key, value in options.items() if value is not None}
    settings = load_experiment({"data": given}, overrides or [], search=False).settings
    corpus = Tasks().corpus(settings)
    summaries = {name: summarise(corpus.split(name)) for name in SPLITS}
    trained_on, shown = corpus.trained_on, sample_pairs(corpus.train, samples)
    in_train = {"train": len(corpus.train)} | {
        name: int(trained_on.covers(corpus.split(name)).sum()) for name in ("valid", "test")
    }
    if as_json:
        keys = ("name", "synthetic", "fingerprint", "unused_columns", "has_ungrouped_rows")
        about = {key: getattr(corpus, key) for key in keys} | {"vocabulary": corpus.tokenizer.size}
        splits = {name: asdict(summaries[name]) | {"in_train": in_train[name]} for name in SPLITS}
        rows = [asdict(each) | {"messages": [m.as_dict() for m in each.messages]} for each in shown]
        print(json.dumps({**about, **splits, "samples": rows}, indent=2))
        return
    kind = settings.policy.model or settings.data.tokens
    print(corpus.label)
    print(f"{corpus.tokenizer.size:,} tokens ({kind}), fingerprint {corpus.fingerprint}\n")
    columns = [_column(summaries[name], in_train[name]) for name in SPLITS]
    table = [[label, *(column[label] for column in columns)] for label in columns[0]]
    print(text_table([["", *SPLITS], *table]))
    if corpus.unused_columns:
        names = printable(", ".join(corpus.unused_columns))
        print(f"\nColumns that only a reward function would see: {names}")
    for sample in shown:
        typer.echo("\n".join(["", *_lines(sample, bool(settings.policy.model))]))


def _column(summary: "SplitSummary", in_train: int) -> dict[str, str]:
    column = {
        "dialogues or rows": f"{summary.dialogues:,}",
        "pairs": f"{summary.pairs:,}",
        "pairs that are in train": f"{in_train:,}",
    }
    if summary.unknown is not None:
        column["unknown tokens"] = f"{summary.unknown:.2%}"
    for name, side in (("contexts", summary.contexts), ("references", summary.references)):
        if side:
            column[f"{name}: mean tokens"] = f"{side.mean_length:.1f}"
            column[f"{name}: most tokens"] = f"{side.longest:,}"
            column[f"{name}: cut at limit"] = f"{side.cut:.1%}"
        if side and side.bigrams is not None:
            column[f"{name}: unique bigrams"] = f"{side.unique_bigrams:,}"
            column[f"{name}: all bigrams"] = f"{side.bigrams:,}"
    return column


def _lines(sample: "Sample", is_exact: bool) -> Iterator[str]:
    """`repr` shows line breaks, and disarms escape sequences."""
    if is_exact:
        yield f"{'prompt':<11}{sample.prompt!r}"
        yield f"{'trained':<11}{sample.trained!r}" if sample.trained else "(no reference)"
        return
    turns = sample.messages
    if len(turns) > 3:
        yield f"{'':<11}(earlier turns: {len(turns) - 3})"
    for turn in turns[-3:]:
        yield f"{turn.role:<11}{turn.content!r}"
    yield f"{'reference':<11}{sample.reference!r}" if sample.reference else "(no reference)"


def fetch(
    name: Annotated[
        str,
        typer.Argument(help="frames, dealornodeal, multiwoz (2.0), multiwoz-2.1 or multiwoz-2.2."),
    ],
    accept_licence: Annotated[
        bool,
        typer.Option("--accept-licence", "--accept-license", help="Accept the corpus's terms."),
    ] = False,
) -> None:
    """Download a corpus into RAYDIALOG_DATA, check its hash, and print its folder."""
    from raydialog.data.corpora import catalogue

    _, download = catalogue.download_named(name)
    if download.terms:
        log.warning(download.terms)
    print(catalogue.fetch(name, accept_licence))
