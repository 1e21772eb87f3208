"""HRED with advantage actor-critic as a competent user writes it in plain PyTorch.

It is the baseline for speed, and the tests' oracle. Batches are padded, all is float32, every term
shares one pass over the contexts, and the critic gives a Q-value for every token.
"""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from benchmarks.plain import PAD, padded, unpadded, write
from raydialog.config.settings import Settings
from raydialog.data.corpus import Batch
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.sequences import Sequences

_GRU_NAMES = {
    "input.weight": "weight_ih_l0",
    "input.bias": "bias_ih_l0",
    "hidden.weight": "weight_hh_l0",
    "hidden.bias": "bias_hh_l0",
}


def in_plain_layout(ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights or gradients of one of raydialog's HREDs or critics, as this file names them."""
    state = {}
    for name, tensor in ours.items():
        layer, _, part = name.partition(".")
        state[f"{layer}.{_GRU_NAMES[part]}" if part in _GRU_NAMES else name] = tensor
    inputs = "writer.weight_ih_l0" if "output.bias" in ours else "reader.weight_ih_l0"
    state[inputs] = torch.cat([state[inputs], state.pop("condition.weight")], dim=1)
    if "actions" in ours:
        for layer, table in ("shared", state.pop("shared")[None]), ("output", state.pop("actions")):
            state[f"{layer}.weight"], state[f"{layer}.bias"] = table[:, :-1], table[:, -1]
    return state


def _beside(embedded: Tensor, condition: Tensor) -> Tensor:
    return torch.cat([embedded, condition[:, None].expand(-1, embedded.shape[1], -1)], dim=2)


def _shifted(targets: Tensor, start: int) -> Tensor:
    return functional.pad(targets[:, :-1], (1, 0), value=start).clamp_min(0)


class PlainHred(nn.Module):
    def __init__(self, weights: Mapping[str, np.ndarray], tokenizer: Tokenizer) -> None:
        """With the weights of one of raydialog's HREDs."""
        super().__init__()
        self.start, self.end, self.markers = tokenizer.start, tokenizer.end, tokenizer.markers
        size, width = weights["embedding.weight"].shape[1], len(weights["first_state.bias"])
        self.embedding = nn.Embedding(tokenizer.size, size)
        self.turn_encoder = nn.GRU(size, width, batch_first=True)
        self.context_encoder = nn.GRU(width, width, batch_first=True)
        self.first_state = nn.Linear(width, width)
        self.writer = nn.GRU(size + width, width, batch_first=True)
        self.output = nn.Linear(width, tokenizer.size)
        self.load_state_dict(in_plain_layout({k: torch.tensor(v) for k, v in weights.items()}))

    def encode(self, contexts: Sequences) -> Tensor:
        turns, counts = [], []
        for tokens in contexts:
            opens = [at for at, token in enumerate(tokens) if not at or token in self.markers]
            turns += [tokens[start:stop] for start, stop in pairwise([*opens, len(tokens)])]
            counts.append(len(opens))
        inputs = self.embedding(padded(Sequences.of(turns), self.output.weight.device).clamp_min(0))
        packed = rnn.pack_padded_sequence(inputs, list(map(len, turns)), True, enforce_sorted=False)
        vectors = self.turn_encoder(packed)[1][0]
        return self.context_encoder(rnn.pack_sequence(vectors.split(counts), False))[1][0]

    def forward(
        self, inputs: Tensor, contexts: Tensor, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        state = self.first_state(contexts).tanh()[None] if state is None else state
        states, state = self.writer(_beside(self.embedding(inputs), contexts), state)
        return self.output(states), state

    def logits(self, targets: Tensor, contexts: Tensor) -> Tensor:
        return self(_shifted(targets, self.start), contexts)[0]

    @torch.no_grad()
    def write(self, contexts: Tensor, limit: int, greedy: bool = False) -> Tensor:
        first = torch.full((len(contexts), 1), self.start, device=contexts.device)
        return write(
            lambda tokens, last: self(tokens, contexts, last), first, None, self.end, limit, greedy
        )


class PlainCritic(nn.Module):
    def __init__(self, vocabulary: int, summary_width: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary + 1, width)
        self.reader = nn.GRU(width + 2 * summary_width, width, batch_first=True)
        self.shared = nn.Linear(width, 1)
        self.output = nn.Linear(width, vocabulary)
        for parameter in (*self.shared.parameters(), *self.output.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, responses: Tensor, conditions: Tensor) -> Tensor:
        """The Q-value of every token, at each position."""
        embedded = self.embedding(_shifted(responses, self.output.out_features))
        states = self.reader(_beside(embedded, conditions))[0]
        weight, bias = self.output.weight + self.shared.weight, self.output.bias + self.shared.bias
        return functional.linear(states, weight, bias)


class PlainActorCritic:
    def __init__(self, model: PlainHred, settings: Settings) -> None:
        self.model, self._settings, output = model, settings, model.output
        self.critic = PlainCritic(output.out_features, output.in_features, settings.critic.width)
        self.target = copy.deepcopy(self.critic.to(output.weight.device))
        groups = [
            {"params": model.parameters(), "lr": settings.train.learning_rate},
            {"params": self.critic.parameters(), "lr": settings.critic.learning_rate},
        ]
        self._optimiser = torch.optim.Adam(groups)
        self._earlier: deque[float] = deque(maxlen=20)

    def loss(self, batch: Batch, contexts: Tensor, responses: Tensor, rewards: Tensor) -> Tensor:
        """The actor's and the critic's, added. `rewards` has a centred one for each response."""
        model, settings, real = self.model, self._settings, responses != PAD
        log_probs = model.logits(responses, contexts).log_softmax(dim=2)
        with torch.no_grad():
            conditions = torch.cat([contexts, model.encode(batch.references)], dim=1)
            probabilities = log_probs.exp()
            later = (probabilities * self.target(responses, conditions)).sum(dim=2) * real
            targets = functional.pad(later[:, 1:], (0, 1))
            targets[torch.arange(len(real)), real.sum(dim=1) - 1] += rewards
        q_values, chosen = self.critic(responses, conditions), responses.clamp_min(0)[:, :, None]
        q_chosen = q_values.gather(2, chosen)[:, :, 0]
        spread = (q_values - q_values.mean(dim=2, keepdim=True)).square().sum(dim=2)
        critic = (q_chosen - targets).square() + settings.critic.penalty * spread
        with torch.no_grad():
            advantages = q_chosen - (probabilities * q_values).sum(dim=2)
        actor = -advantages * log_probs.gather(2, chosen)[:, :, 0]
        loss = (settings.loss.alpha * actor + critic)[real].mean()
        if settings.loss.mle:
            references = padded(batch.references, contexts.device)
            logits = model.logits(references, contexts).flatten(0, 1)
            loss = loss + settings.loss.mle * functional.cross_entropy(logits, references.flatten())
        return loss

    def step(self, batch: Batch, score: Callable[[Sequences], np.ndarray]) -> int:
        """Returns how many tokens it sampled."""
        contexts = self.model.encode(batch.contexts)
        responses = self.model.write(contexts, self._settings.data.max_response)
        rewards = torch.tensor(score(unpadded(responses)), device=contexts.device)
        centred = rewards - np.mean(self._earlier or [float(rewards.mean())])
        self._earlier.append(float(rewards.mean()))
        self._optimiser.zero_grad()
        self.loss(batch, contexts, responses, centred).backward()
        self._optimiser.step()
        with torch.no_grad():
            for delayed, now in zip(
                self.target.parameters(), self.critic.parameters(), strict=True
            ):
                delayed.lerp_(now, self._settings.critic.target_rate)
        return int((responses != PAD).sum())
