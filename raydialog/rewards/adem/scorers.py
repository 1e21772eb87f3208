"""ADEM's two kinds of network that predict a rating, their training, and an ensemble of them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from raydialog.rewards.adem.features import MEASURES, Features
from raydialog.rewards.adem.folder import Fitted

COMPONENTS = 50
HIDDEN = 64
INPUT_SIZES = (0.5, 0.2, 0.2)
BATCH = 128
EPOCHS = 10
MIN_STEPS = 300
CHECKS = 15
MARGIN = 0.1
"""The share of the scale by which a real reply should beat its corruption."""
CONTRAST_WEIGHT = 0.24
"""More would tell more unrelated replies from real ones, and agree less with the raters."""


class Bilinear(nn.Module):
    """The paper's formula, (c'Mr + y'Nr - α) / β, on the vectors' principal components."""

    learning_rate, weight_decay = 1e-2, 0.1

    def __init__(self, width: int) -> None:
        super().__init__()
        size = min(COMPONENTS, width)
        self.centre = nn.Buffer(torch.zeros(width))
        self.components = nn.Buffer(torch.zeros(width, size))
        self.alpha, self.beta = nn.Buffer(torch.tensor(0.0)), nn.Buffer(torch.tensor(1.0))
        self.m, self.n = nn.Parameter(torch.eye(size)), nn.Parameter(torch.eye(size))

    @torch.no_grad()
    def start(self, rated: Features, ratings: Float[Tensor, " exchange"]) -> None:
        """Find the components, then give the first scores the ratings' mean and spread."""
        vectors = torch.cat([rated.context, rated.reference, rated.response])
        self.centre.copy_(vectors.mean(0))
        self.components.copy_(torch.linalg.eigh(vectors.T.cov()).eigenvectors[:, -len(self.m) :])
        first = self(rated)
        self.beta.copy_(first.std().clamp(min=1e-6) / ratings.std().clamp(min=1e-6))
        self.alpha.copy_(first.mean() - self.beta * ratings.mean())

    def forward(self, features: Features) -> Float[Tensor, " exchange"]:
        vectors = features.context, features.reference, features.response
        c, y, r = ((vector - self.centre) @ self.components for vector in vectors)
        return (((c @ self.m + y @ self.n) * r).sum(1) - self.alpha) / self.beta


class Network(nn.Module):
    """One hidden layer over the measures, the response's vector, and that vector's elementwise
    products with the context's and the reference's.
    """

    learning_rate, weight_decay = 3e-3, 0.5

    def __init__(self, width: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(MEASURES))
        self.spread = nn.Buffer(torch.ones(MEASURES))
        self.gains = nn.Buffer(torch.ones(3, 1))
        self.mean_rating = nn.Buffer(torch.tensor(0.0))
        self.vectors = nn.Linear(3 * width, HIDDEN, bias=False)
        self.measures = nn.Linear(MEASURES, HIDDEN)
        self.output = nn.Linear(HIDDEN, 1)

    @torch.no_grad()
    def start(self, rated: Features, ratings: Float[Tensor, " exchange"]) -> None:
        self.centre.copy_(rated.measures.mean(0))
        self.spread.copy_(rated.measures.std(0).clamp(min=0.01))
        # Hundreds of coordinates overfit a few thousand ratings, so they are kept faint.
        sizes = _products(rated).norm(dim=2).mean(0).clamp(min=1e-6)
        self.gains[:, 0] = torch.tensor(INPUT_SIZES) / sizes
        self.mean_rating.copy_(ratings.mean())

    def forward(self, features: Features) -> Float[Tensor, " exchange"]:
        # Clipped, so that an outlandish reply can't carry the score off with it.
        measures = ((features.measures - self.centre) / self.spread).clamp(-4, 4)
        vectors = (_products(features) * self.gains).flatten(1)
        hidden = nn.functional.gelu(self.measures(measures) + self.vectors(vectors))
        return self.mean_rating + self.output(hidden)[:, 0] / 4


def _products(features: Features) -> Float[Tensor, "exchange 3 width"]:
    response = features.response
    return torch.stack([response, response * features.context, response * features.reference], 1)


Predictor = Bilinear | Network
PREDICTORS: dict[str, type[Predictor]] = {"bilinear": Bilinear, "network": Network}


@dataclass(frozen=True)
class Prediction:
    scores: Float[np.ndarray, " exchange"]
    disagreement: Float[np.ndarray, " exchange"]
    """The members' standard deviation, in points of the scale."""


@dataclass(frozen=True)
class Ensemble:
    """Networks fitted on different contexts, whose spread shows where not to believe them."""

    members: Sequence[Predictor]
    scale: tuple[float, float]

    @torch.inference_mode()
    def predict(self, features: Features, at_once: int = 1) -> Prediction:
        """Predict ratings within the scale. An empty response gets the lowest.

        Several at once are faster, but then the rounding of each depends on the others.
        """
        batches = (features[rows] for rows in torch.arange(len(features)).split(at_once))
        shares = np.concatenate(
            [np.column_stack([member(some) for member in self.members]) for some in batches],
            dtype=float,
        )
        low, high = self.scale
        scores = low + (high - low) * shares.clip(0, 1) * (features.lengths > 0)[:, None]
        return Prediction(scores.mean(axis=1), scores.std(axis=1))

    def arrays(self) -> dict[str, np.ndarray]:
        state = torch.nn.ModuleList(self.members).state_dict()
        return {name: tensor.numpy() for name, tensor in state.items()}

    @classmethod
    def of(cls, fitted: Fitted) -> "Ensemble":
        recipe, state = fitted.recipe, {k: torch.tensor(v) for k, v in fitted.arrays.items()}
        width = state.pop("probe").shape[1]
        with torch.device("meta"):
            members = [PREDICTORS[recipe.scorer](width) for _ in range(recipe.members)]
        torch.nn.ModuleList(members).load_state_dict(state, assign=True)
        return cls(members, recipe.scale)


@dataclass(frozen=True)
class Rated:
    features: Features
    ratings: Float[Tensor, " exchange"]
    weights: Float[Tensor, " exchange"]
    fifths: Int[Tensor, " exchange"]

    def losses(self, scorer: Predictor, rows: Tensor) -> Tensor:
        return (scorer(self.features[rows]) - self.ratings[rows]) ** 2


@dataclass(frozen=True)
class Contrasted:
    features: Features
    pairs: Int[Tensor, "exchange 2"]
    """Rows of the features: a real reply's, and its corruption's."""
    weights: Float[Tensor, " exchange"]
    fifths: Int[Tensor, " exchange"]

    def losses(self, scorer: Predictor, rows: Tensor) -> Tensor:
        real, corrupted = (scorer(self.features[side]) for side in self.pairs[rows].T)
        return CONTRAST_WEIGHT * (MARGIN - real + corrupted).relu()


def descend(
    scorer: Predictor, rated: Rated, contrasted: Contrasted | None, watched: int
) -> Predictor:
    """Train on all but the `watched` fifth, and keep the weights that did best on that one."""
    terms = [term for term in (rated, contrasted) if term and (term.fifths != watched).any()]
    pools = [(term.fifths != watched).nonzero()[:, 0] for term in terms]
    scorer.start(rated.features[pools[0]], rated.ratings[pools[0]])
    steps = max(MIN_STEPS, EPOCHS * len(pools[0]) // BATCH)
    draws = [
        pool[torch.multinomial(term.weights[pool], steps * BATCH, replacement=True)].split(BATCH)
        for term, pool in zip(terms, pools, strict=True)
    ]
    optimiser = torch.optim.AdamW(
        scorer.parameters(), scorer.learning_rate, weight_decay=scorer.weight_decay
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    best, lowest = scorer, torch.inf
    for step, batches in enumerate(zip(*draws, strict=True), 1):
        optimiser.zero_grad()
        for term, rows in zip(terms, batches, strict=True):
            term.losses(scorer, rows).mean().backward()
        optimiser.step()
        schedule.step()
        if (steps - step) % (steps // CHECKS) == 0:
            loss = sum(_watched_loss(scorer, term, watched) for term in terms)
            if loss < lowest:
                best, lowest = copy.deepcopy(scorer), loss
    return best


@torch.no_grad()
def _watched_loss(scorer: Predictor, term: Rated | Contrasted, watched: int) -> float:
    rows = (term.fifths == watched).nonzero()[:, 0]
    weights = term.weights[rows]
    return float((term.losses(scorer, rows) * weights / weights.sum()).sum())
