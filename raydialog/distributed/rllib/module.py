"""A policy as an RLModule, with the value function that RLlib's algorithms need."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.utils import make_target_network
from ray.rllib.core.rl_module.apis import (
    TARGET_NETWORK_ACTION_DIST_INPUTS,
    TargetNetworkAPI,
    ValueFunctionAPI,
)
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from raydialog.distributed.rllib.environment import PADDING, Grid, Problem, unpadded
from raydialog.policies.policy import Encoded, Policy, seeded
from raydialog.training.schedule import Stream

Batch = dict[str, Any]


class DialogueModule(TorchRLModule, ValueFunctionAPI, TargetNetworkAPI):
    """Our policy, for RLlib. Its `model_config` is `{"problem": Problem(...)}`.

    To RLlib it has no state, since an observation holds the whole episode so far. A state would be
    stored with every token, and here that includes a vector for each token of the context.
    """

    def setup(self) -> None:
        self._problem: Problem = self.model_config["problem"]
        settings, task = self._problem.settings, self._problem.task
        self.policy = task.starting_policy(settings)
        self.policy.get_parameter("embedding.weight").register_post_accumulate_grad_hook(
            _make_dense
        )
        width = self.policy.output.in_features
        with seeded(Stream.CRITIC.seed(settings.seed)):
            self.value = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))
        for parameter in self.value[-1].parameters():
            nn.init.zeros_(parameter)
        self._contexts = _ContextCache(self.policy)

    def set_state(self, state: Batch) -> None:
        super().set_state(state)
        self._contexts = _ContextCache(self.policy)

    def compute_values(self, batch: Batch, embeddings: Tensor | None = None) -> Tensor:
        if embeddings is None:
            with torch.no_grad():
                embeddings = self._features(self.policy, batch)
        # Detached, so that fitting the values can't undo what the policy knows of language.
        return self.value(embeddings.detach())[:, 0]

    def start_values(self, rewards: list[np.ndarray]) -> None:
        """Start an untrained value function at the mean return of some whole episodes' tokens.

        RLlib gives an episode that a batch cuts short its last value as a return. From 0, that
        would pay for never ending a response whenever rewards are negative.
        """
        if rewards and not (bias := self.value[-1].get_parameter("bias")).any():
            returns = np.concatenate([np.cumsum(each[::-1]) for each in rewards])
            nn.init.constant_(bias, returns.mean())

    def make_target_networks(self) -> None:
        self.target = make_target_network(self.policy)

    def get_target_network_pairs(self) -> list[tuple[Policy, Policy]]:
        return [(self.policy, self.target)]

    def forward_target(self, batch: Batch) -> Batch:
        features = self._features(self.target, batch)
        return {TARGET_NETWORK_ACTION_DIST_INPUTS: self.target.output(features)}

    def _forward(self, batch: Batch, **_: Any) -> Batch:
        return {Columns.ACTION_DIST_INPUTS: self.policy.output(self._features(self.policy, batch))}

    def _forward_train(self, batch: Batch, **_: Any) -> Batch:
        features = self._features(self.policy, batch)
        logits = self.policy.output(features)
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.EMBEDDINGS: features}

    def _features(self, policy: Policy, batch: Batch) -> Float[Tensor, "row width"]:
        """The features that predict each observation's next token."""
        contexts, responses = self._problem.halves(batch[Columns.OBS].cpu().numpy())
        if self.inference_only:  # Its weights change only in `set_state`.
            lasts, encoded = np.arange(len(contexts)), self._contexts.encoded(contexts)
        else:
            lasts = _ends_of_runs(contexts, responses)
            encoded = policy.encode(unpadded(contexts[lasts]))
        written = np.count_nonzero(responses != PADDING, axis=1)
        # Features predict the tokens that they are given, so stand any token in for the next one.
        extended = np.pad(responses[lasts], [(0, 0), (0, 1)], constant_values=PADDING)
        extended[np.arange(len(lasts)), written[lasts]] = policy.end
        sequences = unpadded(extended)
        features = policy.features(encoded, sequences, np.arange(len(lasts)))
        places = sequences.starts[np.searchsorted(lasts, np.arange(len(written)))] + written
        return features.index_select(0, policy.tensor(places))


def _ends_of_runs(contexts: Grid, responses: Grid) -> np.ndarray:
    """The last row of each run of observations of one episode. One pass over it serves all."""
    before, after = responses[:-1], responses[1:]
    carried_on = ((before == after) | (before == PADDING)).all(axis=1)
    carried_on &= (contexts[:-1] == contexts[1:]).all(axis=1)
    return np.flatnonzero(np.append(~carried_on, True))


def _make_dense(parameter: Tensor) -> None:
    """Make a gradient dense, as torch's Adam takes no sparse one."""
    if parameter.grad is not None:
        parameter.grad = parameter.grad.to_dense()


class _ContextCache:
    """Encodes a row's context again only when that row begins another episode."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._contexts = self._longest = np.zeros((0, 0), np.int32)
        self._encoded: Encoded = ()

    def encoded(self, contexts: Grid) -> Encoded:
        lengths = np.count_nonzero(contexts != PADDING, axis=1)
        fits = lengths.max() <= np.count_nonzero(self._longest != PADDING)
        if not fits or contexts.shape != self._contexts.shape:
            self._longest = contexts[[lengths.argmax()]]
            self._encoded = self._policy.encode(unpadded(contexts))
        elif len(rows := np.flatnonzero((contexts != self._contexts).any(axis=1))):
            # The longest context goes with them, so that they are padded to the cache's width.
            fresh = self._policy.encode(unpadded(np.vstack([contexts[rows], self._longest])))
            for kept, new in zip(self._encoded, fresh, strict=True):
                kept[self._policy.tensor(rows)] = new[:-1]
        self._contexts = contexts.copy()
        return self._encoded
