"""Commands that use a trained model: `generate`, `chat`, `evaluate` and `export`."""

import gc
import json
import math
import random
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from raydialog.cli.sweeps import Json, Overrides
from raydialog.errors import InputError
from raydialog.garbage import without_collection
from raydialog.terminal import escaped, printable, text_table

if TYPE_CHECKING:
    from raydialog.inference import Model
    from raydialog.policies.decoding import Decoding

Folder = Annotated[
    str, typer.Argument(metavar="MODEL", help="A trial's model folder, or a Hugging Face model.")
]
Beams = Annotated[int, typer.Option(help="Beam search of this width; 1 is greedy.")]
Temperature = Annotated[float | None, typer.Option(help="Sample, at this temperature.")]
TopK = Annotated[int | None, typer.Option(help="Sample from this many likeliest tokens.")]
TopP = Annotated[float | None, typer.Option(help="Sample from the likeliest with this mass.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")]


def generate(
    model: Folder,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="Dialogues, or contexts and perhaps replies.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[data.columns.NAME=COLUMN]...", show_default=False),
    ] = None,
    beams: Beams = 1,
    count: Annotated[
        int, typer.Option("--n-best", help="Also list this many beams or samples as `responses`.")
    ] = 1,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = 0,
) -> None:
    """Print a JSON line of context, reference and response for each row of a file."""
    from raydialog.config.loading import load_experiment, parse_overrides
    from raydialog.data.readers.layouts import read_contexts

    for key in parse_overrides(overrides or []):
        if not key.startswith("data.columns."):
            raise InputError(f"{key} has no effect here; generating reads only data.columns.*")
    columns = load_experiment({}, overrides or [], search=False).settings.data.columns
    if not (examples := read_contexts(file, columns)):
        raise InputError(f"{file} has no rows")
    decoding = _decoding(beams, count, seed, temperature=temperature, top_k=top_k, top_p=top_p)
    contexts, tools = [each.messages for each in examples], [each.tools for each in examples]
    written = _load(model).replies(contexts, decoding, tools)
    for example, responses in zip(examples, written, strict=True):
        row: dict[str, Any] = {"context": example.context}
        if example.reference is not None:
            row["reference"] = example.reference
        several = {"responses": responses} if count > 1 else {}
        row |= {"response": responses[0], **several}
        line = json.dumps(row, ensure_ascii=False)
        print(line if line.isprintable() and sys.stdout.encoding == "utf-8" else json.dumps(row))


def chat(
    model: Folder,
    system: Annotated[str, typer.Option(metavar="TEXT", help="The system prompt.")] = "",
    beams: Beams = 1,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
) -> None:
    """Talk to a model. /reset forgets the conversation, and /quit or Ctrl-D ends it.

    A model that was trained to negotiate plays Deal or No Deal against you.
    """
    decoding = _decoding(beams, 1, seed, temperature=temperature, top_k=top_k, top_p=top_p)
    loaded = _load(model)
    from raydialog.data.example import Message
    from raydialog.partners.negotiation.partner import HEAD_FILE

    instructions = [Message("system", system)] if system.strip() else []
    turns = list(instructions)
    if loaded.card.synthetic:
        print("This model learned from synthetic dialogues.", file=sys.stderr)
    if (folder := loaded.stored.folder) and HEAD_FILE in folder.files:
        from raydialog.partners.negotiation.by_hand import bargain

        reply, rng = partial(loaded.reply, decoding=decoding), random.Random(seed)
        with suppress(EOFError):
            while True:
                bargain(reply, folder.files[HEAD_FILE], loaded.tokenizer, rng, _ask, print)
        return
    with suppress(EOFError):
        while True:
            if (text := _ask("you> ")) == "/reset":
                turns = list(instructions)
                continue
            turns.append(Message("user", text))
            turns.append(Message("assistant", loaded.reply(turns, decoding)))
            print(_shown(turns[-1].content), flush=True)


def _shown(reply: str) -> str:
    """A person gets the reply's lists and code as they were written. A pipe gets one line."""
    if not sys.stdin.isatty():
        return printable(reply)
    return "bot> " + "\n     ".join(map(escaped, reply.expandtabs(4).splitlines()))


def _ask(prompt: str) -> str:
    """A line that isn't empty. /quit ends the input, as Ctrl-D does."""
    while not (text := input(prompt if sys.stdin.isatty() else "").strip()):
        pass
    if text == "/quit":
        raise EOFError
    return text


@without_collection()
def _load(name: str) -> "Model":
    """Most of the wait is importing torch and transformers, whose objects never become garbage."""
    from raydialog.inference import Model

    model = Model(name)
    gc.freeze()
    return model


@without_collection()
def _decoding(beams: int, count: int, seed: int | None, **sampling: float | None) -> "Decoding":
    from raydialog.config.keys import validate
    from raydialog.config.settings import SamplingSettings
    from raydialog.policies.decoding import Decoding

    given = {name: value for name, value in sampling.items() if value is not None}
    return Decoding(beams, validate(SamplingSettings, given) if given else None, count, seed)


def evaluate(
    source: Annotated[str, typer.Argument(metavar="FILE|MODEL")],
    overrides: Overrides = None,
    split: Annotated[str, typer.Option(help="For a model: train, valid or test.")] = "valid",
    data: Annotated[str | None, typer.Option(metavar="PATH", help="As data.path.")] = None,
    tokenised: Annotated[
        bool | None,
        typer.Option("--tokenised/--untokenised", help="Whether a file's words are already split."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print the metrics of a file of context, reference and response, or of a model on a split.

    A model's --data is by default its own corpus, and reward.* settings add that reward's scores.
    For a file, --data is what unseen_bigrams is counted against, and whether the text is tokenised
    is by default read off it.
    """
    from raydialog import api
    from raydialog.config.card import is_foreign
    from raydialog.config.loading import parse_overrides
    from raydialog.storage import user_path

    if "://" not in source and user_path(source).is_file():
        if overrides:
            raise InputError(f"{overrides[0]}: settings are for evaluating a model, and not a file")
        metrics = _of_file(source, data, tokenised)
    elif "://" in source or user_path(source).is_dir() or is_foreign(source):
        metrics = api.evaluate(source, parse_overrides(overrides or []), data=data, split=split)
    else:
        raise InputError(f"{source}: no such file or model folder")
    known = {name: None if math.isnan(value) else value for name, value in metrics.items()}
    if as_json:
        print(json.dumps(known))
        return
    shown = {name: "none" if v is None else f"{v:.4f}" for name, v in known.items()}
    if shown.get("unseen_bigrams") == "none":
        shown["unseen_bigrams"] = "needs --data"
    print(text_table(list(shown.items())))


def _of_file(file: str, data: str | None, tokenised: bool | None) -> dict[str, float]:
    from raydialog.evaluation.files import evaluate_file

    seen = None
    if data:
        from raydialog.config.data import DataSettings
        from raydialog.data.prepare import prepare
        from raydialog.training.task import reference_bigrams

        seen = reference_bigrams(prepare(DataSettings(path=data)).train)
    return evaluate_file(file, seen, tokenised)


def export(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A trial's model folder.")],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[
        Literal["float32", "bfloat16"],
        typer.Option(help="bfloat16 halves the size, and rounds away part of what was learned."),
    ] = "float32",
) -> None:
    """Write a plain Hugging Face folder for a server or the hub, with any adapters merged in."""
    from raydialog.export.folder import export

    folder = export(model, out, dtype)
    print(escaped(f"Exported to {folder}. Read its model card, README.md, before you publish it."))
