"""A blind study of two models' responses: the pages for raters, and scoring their answers."""

import hashlib
import logging
import math
import os
import random
import secrets
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Literal

import jinja2
from pydantic import BaseModel, ValidationError
from scipy.stats import binomtest

from raydialog.data.example import Message
from raydialog.data.readers.records import open_text, read_records, reading
from raydialog.errors import InputError
from raydialog.storage import replacing

log = logging.getLogger(__name__)

KEY = "key.json"
QUESTIONS = {
    "relevance": "Which response is more relevant to the conversation?",
    "diversity": "Which response is more interesting, and less generic?",
}

Side = Literal["A", "B"]
Context = tuple[Message, ...]

Votes = Mapping[int, int]  # one rater's, by context: 1 for the first file, -1 against, 0 a tie


class Item(BaseModel):
    context: int  # its place in the draw
    first: Side  # where the first file's response stands


class Key(BaseModel):
    """All that is needed to read the answers. The pages don't say which side is which file's."""

    format: Literal[1, 2]
    study: str
    seed: int
    first: str
    second: str
    pages: dict[str, list[Item]]
    shared: int | None = None
    """How many contexts both files have. Format 1 has neither this count nor the next."""
    identical: int | None = None
    """How many of those have the same response in both files, and were left out of the draw."""
    drawn: list[tuple[Context, str, str]] = []
    """Each drawn context, with the first file's response and the second's. Format 1 has none."""


def make_study(
    first: Path,
    second: Path,
    out: Path,
    contexts: int = 100,
    per_page: int = 25,
    raters: int = 3,
    seed: int | None = None,
) -> Key:
    """Write `out/pages/*.html` and `out/key.json`. Without a seed, one is drawn and recorded."""
    if min(contexts, per_page, raters) < 1:
        raise InputError("a study needs at least one context, one context a page and one rater")
    ours, theirs = _responses(first), _responses(second)
    shared = [context for context in ours if context in theirs]
    if not shared:
        raise InputError(f"{first} and {second} share no context: generate both from one file")
    differing = [context for context in shared if _words(ours[context]) != _words(theirs[context])]
    if not differing:
        raise InputError(f"{first} and {second} have the same responses: there is nothing to rate")
    if len(shared) < max(contexts, len(ours), len(theirs)):
        log.info("The files share %d distinct contexts; the draw is from those", len(shared))

    seed = secrets.randbits(48) if seed is None else seed
    rng = random.Random(seed)
    drawn = rng.sample(differing, min(contexts, len(differing)))
    rows = [(context, ours[context], theirs[context]) for context in drawn]
    pages = {
        f"set-{number}-rater-{rater}": _shuffled(range(len(rows))[start : start + per_page], rng)
        for number, start in enumerate(range(0, len(rows), per_page), 1)
        for rater in range(1, raters + 1)
    }
    study = hashlib.sha256(ascii((seed, rows, pages)).encode()).hexdigest()[:12]
    key = Key(
        format=2,
        study=study,
        seed=seed,
        first=_name(first),
        second=_name(second),
        pages=pages,
        shared=len(shared),
        identical=len(shared) - len(differing),
        drawn=rows,
    )
    try:
        _write(out, key)
    except OSError as error:
        raise InputError(f"can't write the study to {out}: {error.strerror}") from error
    return key


def _words(response: str) -> list[list[str]]:
    """The words of each line. A rater sees line breaks, but not how many spaces there are."""
    return [line.split() for line in response.strip().splitlines()]


def _name(path: Path) -> str:
    """The path as text that JSON can hold, even if its bytes are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _responses(path: Path) -> dict[Context, str]:
    """A file's response to each context. One that is repeated, such as a greeting, counts once."""
    responses: dict[Context, str] = {}
    for row in read_records(path):
        responses.setdefault(tuple(row.turns("context")), row.text("response"))
    return responses


def _shuffled(contexts: Sequence[int], rng: random.Random) -> list[Item]:
    """Draw an order and sides for one rater, so that a liking for one side cancels out."""
    both: list[Side] = ["A", "B"]
    sides = rng.sample(both * -(-len(contexts) // 2), len(contexts))
    order = rng.sample(contexts, len(contexts))
    return [Item(context=context, first=side) for context, side in zip(order, sides, strict=True)]


def _write(out: Path, key: Key) -> None:
    if os.path.lexists(out / KEY):
        raise InputError(f"{out} holds a study already, and its answers need its key: use another")
    files = {page: out / "pages" / f"{page}.html" for page in key.pages}
    for file in files.values():
        if os.path.lexists(file):
            raise InputError(f"{file} exists already: use another --out, or remove it")
    (out / "answers").mkdir(parents=True, exist_ok=True)
    loader = jinja2.PackageLoader("raydialog.evaluation")
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("study.html")
    for page, items in key.pages.items():
        shown = []
        for item in items:
            context, *responses = key.drawn[item.context]
            shown.append((context, responses if item.first == "A" else responses[::-1]))
        html = template.render(study=key.study, page=page, items=shown, questions=QUESTIONS)
        with replacing(files[page]) as partial:
            partial.write_text(html, encoding="utf-8", errors="replace")
    with replacing(out / KEY) as partial:
        partial.write_text(key.model_dump_json(indent=1), encoding="utf-8")


class Answers(BaseModel):
    """What a page saves: for each question, a choice for each item, or null."""

    format: Literal[1]
    study: str
    page: str
    answers: dict[str, list[Literal["A", "B", "tie"] | None]]


@dataclass(frozen=True)
class Tally:
    """The answers to one question, counted for and against the first file."""

    wins: int
    losses: int
    ties: int
    contexts_won: int
    contexts_lost: int
    kappa: float | None  # None without two raters of the same contexts
    p: float


def read_key(study: Path) -> Key:
    return _read(study / KEY, Key, "the key of a study")


def score_study(key: Key, files: Sequence[Path]) -> dict[str, Tally]:
    """Tally each question. A folder among `files` stands for the JSON files in it."""
    return {question: _outcome(raters) for question, raters in read_votes(key, files).items()}


def read_votes(key: Key, files: Sequence[Path]) -> dict[str, list[Votes]]:
    """For each question, each rater's votes."""
    pages = _read_answers(key, files)
    if waiting := [page for page in key.pages if page not in pages]:
        log.warning("No answers yet for %s", ", ".join(waiting))
    return {
        question: [
            {
                item.context: 0 if choice == "tie" else 1 if choice == item.first else -1
                for item, choice in zip(key.pages[page], answers.answers[question], strict=True)
                if choice
            }
            for page, answers in pages.items()
        ]
        for question in QUESTIONS
    }


def cohens_kappa(these: Sequence[int], those: Sequence[int]) -> float:
    """Agreement beyond chance (Cohen, 1960). NaN if both always gave one and the same answer."""
    agreed = sum(a == b for a, b in zip(these, those, strict=True)) * len(these)
    counts = Counter(those)
    by_chance, most = sum(counts[a] for a in these), len(these) ** 2
    return (agreed - by_chance) / (most - by_chance) if by_chance < most else math.nan


def _outcome(raters: Sequence[Votes]) -> Tally:
    ratings = Counter(vote for votes in raters for vote in votes.values())
    # Raters of one context are not independent, so the sign test counts each context once.
    margins: Counter[int] = Counter()
    raters_of = defaultdict(list)
    for rater, votes in enumerate(raters):
        for context, vote in votes.items():
            margins[context] += vote
            raters_of[context].append(rater)
    won, lost = sum(m > 0 for m in margins.values()), sum(m < 0 for m in margins.values())
    kappas = []
    for a, b in sorted({pair for group in raters_of.values() for pair in combinations(group, 2)}):
        both = raters[a].keys() & raters[b].keys()
        kappas.append(cohens_kappa([raters[a][c] for c in both], [raters[b][c] for c in both]))
    defined = [kappa for kappa in kappas if not math.isnan(kappa)]
    return Tally(
        wins=ratings[1],
        losses=ratings[-1],
        ties=ratings[0],
        contexts_won=won,
        contexts_lost=lost,
        kappa=statistics.fmean(defined) if defined else None,
        p=float(binomtest(won, won + lost).pvalue) if won + lost else 1.0,
    )


def _read_answers(key: Key, given: Sequence[Path]) -> dict[str, Answers]:
    files = [
        file
        for path in given
        for file in (sorted(path.glob("[!.]*.[jJ][sS][oO][nN]")) if path.is_dir() else [path])
        if file.name != KEY
    ]
    pages: dict[str, Answers] = {}
    sources: dict[tuple[str, str, int], Path] = {}
    for file in files:
        found = _read(file, Answers, "answers saved by a study's page")
        if found.study != key.study or found.page not in key.pages:
            raise InputError(f"{file} holds the answers to another study")
        expected = dict.fromkeys(QUESTIONS, len(key.pages[found.page]))
        if {name: len(choices) for name, choices in found.answers.items()} != expected:
            raise InputError(f"{file} doesn't have one entry for each question of {found.page}")
        # A rater may have saved more than once, so each file fills in what the others left open.
        merged = pages.setdefault(found.page, found).answers
        for question, column in found.answers.items():
            for item, choice in ((item, choice) for item, choice in enumerate(column) if choice):
                source = sources.setdefault((found.page, question, item), file)
                if merged[question][item] not in (None, choice):
                    raise InputError(
                        f"{source} and {file} answer {found.page} differently, on {question} in "
                        f"conversation {item + 1}: keep one"
                    )
                merged[question][item] = choice
    choices = [c for found in pages.values() for column in found.answers.values() for c in column]
    if not any(choices):
        raise InputError(f"there are no answers in {', '.join(map(str, given))}")
    if skipped := choices.count(None):
        log.warning("%d of %d questions were left unanswered", skipped, len(choices))
    return pages


def _read[Model: BaseModel](path: Path, model: type[Model], what: str) -> Model:
    with reading(path), open_text(path) as file:
        text = file.read()
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join([*map(str, first["loc"][:2]), first["msg"]])
        raise InputError(f"{path} is not {what}: {problem!r}") from error
