"""Files of contexts, references and responses."""

import logging
import os
import re
from collections.abc import Sequence, Set

from raydialog.data.readers.records import read_records
from raydialog.data.words import words
from raydialog.errors import InputError
from raydialog.evaluation.metrics import Bigram, text_metrics

log = logging.getLogger(__name__)

_STOP_APART = re.compile(r"\s[.,?!](?!\S)")
_STOP_ATTACHED = re.compile(r"\w[.,?!](?!\S)")


def evaluate_file(
    path: str | os.PathLike[str],
    seen_bigrams: Set[Bigram] | None = None,
    tokenised: bool | None = None,
) -> dict[str, float]:
    """The text metrics of a file's responses.

    Text is split as in training unless it is `tokenised` already, which by default is read off it.
    """
    rows = [(row.text("response"), row.text("reference")) for row in read_records(path)]
    if not rows:
        raise InputError(f"{path} has no rows")
    responses, references = zip(*rows, strict=True)
    if tokenised is None:
        tokenised = looks_tokenised(responses) and looks_tokenised(references)
    how = (
        "already tokenised, so split at spaces" if tokenised else "split into words as in training"
    )
    log.info("%s: %d responses, %s", path, len(rows), how)
    split = str.split if tokenised else words
    return text_metrics(list(map(split, responses)), list(map(split, references)), seen_bigrams)


def looks_tokenised(texts: Sequence[str]) -> bool:
    """Whether text is lower case, with nine in ten stops and commas apart from their word.

    Not all of them, because tokenisers keep abbreviations such as "st." whole.
    """
    text = "\n".join(texts)
    apart, attached = len(_STOP_APART.findall(text)), len(_STOP_ATTACHED.findall(text))
    return text == text.lower() and apart > 0 and apart >= 9 * attached
