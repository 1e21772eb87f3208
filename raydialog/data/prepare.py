"""From the settings under `data` to a corpus, which is tokenised once and cached as Arrow."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from raydialog import fingerprints
from raydialog.config.data import NAMED_CORPORA, DataSettings
from raydialog.data.cache import Entry, load_or_build_entry
from raydialog.data.corpora.catalogue import find_source
from raydialog.data.corpus import Arrays, Corpus, Split
from raydialog.data.cuts import check_prompts
from raydialog.data.example import SPLITS, Dialogue, Message
from raydialog.data.readers.records import reading
from raydialog.data.readers.sources import Source
from raydialog.data.readers.turns import MARKED_BAD
from raydialog.data.splitting import Splits, complete_splits
from raydialog.data.tokenizers.tokenizer import Tokenizer, fit_tokenizer, load_tokenizer
from raydialog.data.trained_on import TrainedOn
from raydialog.data.words import words
from raydialog.errors import InputError
from raydialog.garbage import without_collection

log = logging.getLogger(__name__)

# A cache entry is valid only for the code that wrote it, so no version number can be forgotten.
_CODE = fingerprints.of_parts(
    path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))
)


def prepare(
    settings: DataSettings, tokenizer: Tokenizer | None = None, may_stretch: bool = False
) -> Corpus:
    """The corpus that the settings name. A given tokeniser is used in place of fitting one.

    A prompt that can't be cut to `max_context` is refused, unless it `may_stretch` past that.
    """
    if settings.path in NAMED_CORPORA:  # Published results depend on their released splits.
        settings = settings.model_copy(update={"split_version": 1})
    source, version = find_source(settings), settings.split_version
    entry = _cached(source, settings, tokenizer)
    for notice in entry.notices:
        log.warning("%s: %s", source.name, notice)
    tokenizer = tokenizer or load_tokenizer(entry.tokenizer_files)
    limits = settings.max_context, tokenizer.room(settings.max_response), may_stretch
    train, valid, test = (
        Split(arrays, tokenizer, *limits, split_version=version) for arrays in entry.splits
    )
    try:
        for split in (train, valid, test):
            check_prompts(split)
    except InputError as error:
        raise InputError(f"{source.name}: {error}") from None
    return Corpus(
        source.name,
        source.synthetic,
        settings.max_response,
        tokenizer,
        train,
        valid,
        test,
        entry.counts_json,
        columns=tuple(entry.columns),
        unused_columns=tuple(name for name, is_unused in entry.columns.items() if is_unused),
        has_ungrouped_rows=entry.has_ungrouped_rows,
    )


def _cached(source: Source, settings: DataSettings, tokenizer: Tokenizer | None) -> Entry:
    key = _key(source, settings, tokenizer)

    def build() -> Entry:
        log.info("Reading and tokenising %s", source.name)
        with without_collection():
            entry = _build(source, settings, tokenizer)
        if key != _key(source, settings, tokenizer):
            raise InputError(f"{source.name} changed while it was being read; try again")
        return entry

    return load_or_build_entry(key, build)


def _key(source: Source, settings: DataSettings, tokenizer: Tokenizer | None) -> str:
    used = settings.model_dump_json(exclude={"path", "max_context"})
    names = [file.parts[-2:] for file in source.files]  # These decide formats and splits.
    parts = [json.dumps([_CODE, used, source.version, names]).encode()]
    for file in source.files:
        with reading(file):
            parts.append(fingerprints.of_path(file).encode())
    return fingerprints.of_parts([*parts, *_identity(tokenizer)] if tokenizer else parts)[:32]


def _build(source: Source, settings: DataSettings, given: Tokenizer | None) -> Entry:
    version = settings.split_version
    splits, notices, has_ungrouped_rows = _read(source, version)
    counts = [_count_words(splits[name]) for name in SPLITS]
    tokenizer = given or fit_tokenizer(counts[0], settings)
    arrays = [Arrays.of(splits[name], tokenizer, settings.max_response, version) for name in SPLITS]
    notices += _leaks(
        *(Split(split, tokenizer, settings.max_context, split_version=version) for split in arrays)
    )
    return Entry(
        arrays,
        {} if given else tokenizer.files(),
        json.dumps(dict(sum(counts, Counter[str]()).most_common())).encode(),
        notices,
        _columns([dialogue for name in SPLITS for dialogue in splits[name]]),
        has_ungrouped_rows,
    )


def _read(source: Source, split_version: int) -> Splits:
    """All three splits, and what the user should know about how they were made."""
    skipped: Counter[str] = Counter()
    found = {name: list(dialogues) for name, dialogues in source.read(skipped).items()}
    # Where every reply was left out as bad, the rows that remain are not a set of prompts.
    has_replies = skipped[MARKED_BAD] or any(each.replies for each in chain(*found.values()))
    given = {}
    for name, dialogues in found.items():
        if has_replies:
            given[name] = [dialogue for dialogue in dialogues if dialogue.replies]
        else:
            given[name] = [_asking(dialogue) for dialogue in dialogues if dialogue.is_prompt]
        skipped["rows or dialogues with no reply to a context"] += len(dialogues) - len(given[name])
    notices = [f"skipped {what}: {count:,}" for what, count in skipped.items() if count]
    try:
        splits = complete_splits(given, split_version)
    except InputError as error:
        raise InputError("; ".join([f"{source.name}: {error}", *notices])) from None
    return splits._replace(notices=notices + splits.notices)


def _asking(prompt: Dialogue) -> Dialogue:
    """A prompt as a corpus holds it: with an empty turn where its reference would be."""
    return replace(
        prompt, turns=(*prompt.turns, Message("assistant", "")), replies=(len(prompt.turns),)
    )


def _columns(dialogues: Sequence[Dialogue]) -> dict[str, bool]:
    rows = (json.loads(dialogue.columns) for dialogue in dialogues if dialogue.columns)
    unused = {name for dialogue in dialogues for name in dialogue.unused}
    return {name: name in unused for name in dict.fromkeys(chain.from_iterable(rows))}


def _leaks(train: Split, valid: Split, test: Split) -> list[str]:
    """A notice that counts the held-out pairs that are also in train, if there are any."""
    trained_on = TrainedOn.of(train)
    in_valid, in_test = (int(trained_on.covers(split).sum()) for split in (valid, test))
    if not in_valid + in_test:
        return []
    return [
        f"{in_valid:,} of {len(valid):,} valid pairs and {in_test:,} of {len(test):,} test pairs "
        "are also in train, or their conversation is"
        + "; the verdict leaves out those of the test split"
        * bool(in_test)
    ]


def _count_words(dialogues: Iterable[Dialogue]) -> Counter[str]:
    turns = [turn for dialogue in dialogues for turn in dialogue.turns]
    counts = Counter(chain.from_iterable(words(t.content) for t in turns if t.role != "system"))
    # Instructions are long, and mostly the same.
    for text, times in Counter(turn.content for turn in turns if turn.role == "system").items():
        counts.update({word: count * times for word, count in Counter(words(text)).items()})
    return counts


def _identity(tokenizer: Tokenizer) -> list[bytes]:
    return [content for _, content in sorted(tokenizer.files().items())]
