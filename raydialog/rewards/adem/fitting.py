"""Fitting ADEM on four fifths of the rated conversations, and testing it on the rest."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

import numpy as np
import torch

from raydialog.policies.policy import seeded
from raydialog.rewards.adem import ratings as adem_ratings
from raydialog.rewards.adem.features import Features, StoredEncoder, features_of, probe
from raydialog.rewards.adem.folder import Fitted, Recipe
from raydialog.rewards.adem.ratings import Contrast, Exchange, Rating
from raydialog.rewards.adem.scorers import PREDICTORS, Contrasted, Ensemble, Rated, descend
from raydialog.rewards.audit import GENERIC
from raydialog.rewards.feedback.agreement import HeldOut, correlation
from raydialog.rewards.feedback.hardening import GENERIC_TO_LEARN, wins_by_kind
from raydialog.rewards.models.encoders import open_encoder

log = logging.getLogger(__name__)

TRUSTED_SHARE = 0.95
UNRELATED_WEIGHT = 1.4
"""An unrelated reply is the hardest corruption to tell, so those get over half of the weight."""
CORRUPTED_WORDS = 2000
"""The most words to encode for one kind of corruption in one fifth. More teach nothing more."""
PREDICTED_AT_ONCE = 1024

Encode = Callable[[Sequence[Exchange]], Features]


def held_out(
    ensemble: Ensemble,
    encode: Encode,
    ratings: Sequence[Rating],
    conversations: np.ndarray,
) -> HeldOut:
    features = encode([rating.exchange for rating in ratings])
    predictors = {
        "ADEM": ensemble.predict(features, PREDICTED_AT_ONCE).scores,
        "length": features.lengths,
        "cosine": features.context_cosines,
    }
    scores, files = np.array([r.score for r in ratings]), np.array([r.file for r in ratings])
    by_file = {file: files == file for file in dict.fromkeys(files.tolist())}
    agreements = [
        correlation(file, name, predicted[rows], scores[rows], conversations[rows])
        for file, rows in by_file.items()
        for name, predicted in predictors.items()
    ]
    pairs = adem_ratings.thinned(adem_ratings.contrasts(ratings, GENERIC), CORRUPTED_WORDS)
    return HeldOut(
        agreements,
        _wins(ensemble, encode, pairs),
        _wins(ensemble, encode, [pair.against_itself() for pair in pairs]),
    )


def _wins(ensemble: Ensemble, encode: Encode, pairs: Sequence[Contrast]) -> dict[str, float]:
    if not pairs:
        return {}
    exchanges, rows = adem_ratings.distinct_exchanges(pairs)
    scores = ensemble.predict(encode(exchanges), PREDICTED_AT_ONCE).scores
    return wins_by_kind([pair.kind for pair in pairs], *scores[rows].T)


def fit(ratings: Sequence[Rating], recipe: Recipe) -> tuple[Fitted, HeldOut]:
    encoder = StoredEncoder(open_encoder(recipe.encoder))
    encode = partial(features_of, encoder=encoder)
    conversations, fifths = adem_ratings.placed(ratings)
    tested, *training = (list(compress(ratings, fifths == fifth)) for fifth in range(5))
    rated = _rated(training, recipe, encode)
    contrasted = _contrasted(training, encode) if recipe.hardened else None
    members = []
    with seeded(recipe.seed):
        for member in range(recipe.members):
            log.info(f"Fitting scorer {member + 1} of {recipe.members}")
            scorer = PREDICTORS[recipe.scorer](rated.features.response.shape[1])
            members.append(descend(scorer, rated, contrasted, watched=member % len(training)))
    ensemble = Ensemble(members, recipe.scale)
    disagreement = ensemble.predict(rated.features, PREDICTED_AT_ONCE).disagreement
    limit = float(np.quantile(disagreement, TRUSTED_SHARE))
    fitted = Fitted(recipe, limit, {**ensemble.arrays(), "probe": probe(encoder)})
    return fitted, held_out(ensemble, encode, tested, conversations[fifths == 0])


def _rated(fifths: list[list[Rating]], recipe: Recipe, encode: Encode) -> Rated:
    ratings = [rating for fifth in fifths for rating in fifth]
    features = encode([rating.exchange for rating in ratings])
    low, high = recipe.scale
    shares = (np.array([rating.score for rating in ratings]) - low) / (high - low)
    # One file's raters are kinder than another's, which says nothing about the replies.
    files = np.unique([rating.file for rating in ratings], return_inverse=True)[1]
    shares += shares.mean() - (np.bincount(files, shares) / np.bincount(files))[files]
    is_paper = recipe.scorer == "bilinear"
    weights = balance(shares, features.lengths) if is_paper else np.ones(len(shares))
    return Rated(features, torch.tensor(shares).float(), torch.tensor(weights), _numbered(fifths))


def balance(ratings: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Weights under which a reply's length says nothing of its rating, taking each in quarters."""
    rows, columns = (np.digitize(x, np.quantile(x, [0.25, 0.5, 0.75])) for x in (ratings, lengths))
    joint = np.zeros((4, 4))
    np.add.at(joint, (rows, columns), 1 / len(ratings))
    return joint.sum(1)[rows] * joint.sum(0)[columns] / joint[rows, columns]


def _contrasted(fifths: list[list[Rating]], encode: Encode) -> Contrasted | None:
    made = [
        adem_ratings.thinned(adem_ratings.contrasts(fifth, GENERIC_TO_LEARN), CORRUPTED_WORDS)
        for fifth in fifths
    ]
    made = [
        [
            *some,
            *(contrast.against_itself() for contrast in some[::4]),
            *adem_ratings.strangers(fifth),
        ]
        for some, fifth in zip(made, fifths, strict=True)
    ]
    if not (pairs := [contrast for some in made for contrast in some]):
        return None
    log.info(f"Adding {len(pairs):,} corrupted replies, whose labels are synthetic")
    exchanges, rows = adem_ratings.distinct_exchanges(pairs)
    weights = [
        pair.weight * (UNRELATED_WEIGHT if pair.kind == "unrelated" else 1) for pair in pairs
    ]
    features = encode(exchanges)
    return Contrasted(features, torch.tensor(rows), torch.tensor(weights), _numbered(made))


def _numbered(fifths: Sequence[Sequence[object]]) -> torch.Tensor:
    return torch.tensor([number for number, fifth in enumerate(fifths) for _ in fifth])
