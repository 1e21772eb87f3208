"""A table of word vectors, from a file or from an encoder, whose vectors are cached on disk."""

import json
import logging
import time
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock
from jaxtyping import Float

from raydialog import fingerprints
from raydialog.errors import InputError
from raydialog.huggingface import load_pretrained
from raydialog.rewards.vectors.files import find_vector_file
from raydialog.storage import cache_folder, replacing

log = logging.getLogger(__name__)

MIN_SHARE_OF_WORDS = 0.05
MIN_SHARE_OF_TEXT = 0.25

MAX_PIECES = 32
BATCH_PIECES = 1024
SECONDS_BETWEEN_REPORTS = 10


def word_vectors(
    source: str, words: Sequence[str], counts: Sequence[int] | None = None
) -> Float[np.ndarray, "word width"]:
    """A row for each of `words`, from a Hugging Face encoder or a GloVe or fastText file.

    An unknown word has zeros. With `counts`, coverage is also checked as a share of running text.
    """
    file = find_vector_file(source)
    found = file.read(words) if file else encoded_words(source, words)
    unknown = np.zeros_like(next(iter(found.values()), ()), np.float32)
    table = np.stack([found.get(word, unknown) for word in words])
    known = np.count_nonzero(table, axis=1) > 0

    coverage = f"{source} covers {known.sum():,} of {len(words):,} words ({known.mean():.1%})"
    too_few = known.mean() < MIN_SHARE_OF_WORDS
    if counts is not None:
        share = np.average(known, weights=counts)
        coverage += f" and {share:.1%} of the text"
        too_few |= share < MIN_SHARE_OF_TEXT
    if too_few:
        raise InputError(f"{coverage}, which is too little: use fuller vectors in its language")
    log.info(coverage)
    return table


def source_fingerprint(source: str) -> str:
    if file := find_vector_file(source):
        return fingerprints.of_texts(fingerprints.of_path(file.path), file.member)
    return fingerprints.of_model(source)


def encoded_words(encoder: str, words: Sequence[str]) -> dict[str, np.ndarray]:
    """The vectors of `words`, and of those cached earlier. All zeros for one it can't spell."""
    name = f"words-{fingerprints.of_model(encoder)}"
    return cached_vectors(name, words, lambda missing: _encode(encoder, missing))


def _encode(encoder: str, words: list[str]) -> np.ndarray:
    """The last layer's output for each word alone, averaged over the word's own pieces."""
    import torch

    log.info("Encoding %s words with %s; they are cached for next time", f"{len(words):,}", encoder)
    tokenizer, model = load_pretrained(encoder)
    encoded = tokenizer(
        words,
        truncation=True,
        max_length=MAX_PIECES,
        return_special_tokens_mask=True,
        split_special_tokens=True,
    )
    by_length = defaultdict(list)
    for row, pieces in enumerate(encoded["input_ids"]):
        if pieces:
            by_length[len(pieces)].append(row)
    table = np.zeros((len(words), model.config.hidden_size), np.float32)
    done, reported = 0, time.monotonic()
    for length, rows in sorted(by_length.items()):
        for start in range(0, len(rows), BATCH_PIECES // length):
            batch = rows[start : start + BATCH_PIECES // length]
            ids = torch.tensor([encoded["input_ids"][row] for row in batch])
            own = torch.tensor([encoded["special_tokens_mask"][row] for row in batch]) == 0
            own &= ids != tokenizer.unk_token_id
            outputs = model(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state
            table[batch] = (outputs * own[..., None]).sum(1) / own.sum(1, keepdim=True).clamp(min=1)
            done += len(batch)
            if time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
                log.info("  %s of %s words", f"{done:,}", f"{len(words):,}")
                reported = time.monotonic()
    return table


def cached_vectors(
    name: str, keys: Iterable[str], compute: Callable[[list[str]], np.ndarray]
) -> dict[str, np.ndarray]:
    """The vectors of `keys` and of all earlier ones. `compute` gets only the keys that are new."""
    path = cache_folder() / "vectors-1" / f"{name}.npz"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            vectors = _read(path)
            if missing := sorted(set(keys) - set(vectors)):
                vectors |= zip(missing, compute(missing), strict=True)
                _write(path, vectors)
    except OSError as error:
        raise InputError(f"{path.parent}: {error.strerror}; set RAYDIALOG_CACHE") from error
    return vectors


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return dict(zip(json.loads(stored["keys"].tobytes()), stored["table"], strict=True))
    except FileNotFoundError, EOFError, ValueError, KeyError, zipfile.BadZipFile:
        return {}


def _write(path: Path, vectors: dict[str, np.ndarray]) -> None:
    keys = np.frombuffer(json.dumps(list(vectors)).encode(), np.uint8)
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, keys=keys, table=np.stack(list(vectors.values())))
