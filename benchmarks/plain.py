"""The first paper's recipe as a competent user writes it in plain PyTorch.

It is the baseline for speed, and the tests' oracle for losses and gradients. Batches are padded,
all is float32, both terms share one encoder pass, and sampling stops once all have ended.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from raydialog.config.settings import Settings
from raydialog.data.corpus import Batch
from raydialog.sequences import Sequences

PAD = -100
State = tuple[Tensor, Tensor]


def padded(sequences: Sequences, device: torch.device) -> Tensor:
    rows = [torch.tensor(row) for row in sequences]
    return rnn.pad_sequence(rows, batch_first=True, padding_value=PAD).to(device)


def unpadded(tokens: Tensor) -> Sequences:
    return Sequences.of([token for token in row if token != PAD] for row in tokens.tolist())


def write(
    step: Callable[[Tensor, Any], tuple[Tensor, Any]],
    tokens: Tensor,
    state: Any,
    end: int,
    limit: int,
    greedy: bool,
) -> Tensor:
    """`step` takes the last tokens and a state to the next logits and state."""
    ended, written = torch.zeros_like(tokens, dtype=torch.bool), []
    for _ in range(limit):
        logits, state = step(tokens, state)
        if greedy:
            tokens = logits[:, 0].argmax(dim=1, keepdim=True)
        else:
            tokens = torch.multinomial(logits[:, 0].softmax(dim=1), 1)
        written.append(tokens.masked_fill(ended, PAD))
        ended |= tokens == end
        if ended.all():
            break
    return torch.cat(written, dim=1)


class PlainSeq2Seq(nn.Module):
    def __init__(self, weights: Mapping[str, np.ndarray], start: int, end: int) -> None:
        """With the weights of one of raydialog's LSTM policies."""
        super().__init__()
        self.start, self.end = start, end
        (vocabulary, size), width = weights["embedding.weight"].shape, len(weights["combine.bias"])
        self.embedding = nn.Embedding(vocabulary, size)
        self.encoder = nn.LSTM(size, width, batch_first=True)
        self.writer = nn.LSTM(size, width, batch_first=True)
        self.combine = nn.Linear(2 * width, width)
        self.output = nn.Linear(width, vocabulary)
        state = {name: torch.tensor(array) for name, array in weights.items()}
        inputs = state["encoder.weight_ih_l0"]  # Its last column is the bias.
        state["encoder.weight_ih_l0"], state["encoder.bias_ih_l0"] = inputs[:, :-1], inputs[:, -1]
        self.load_state_dict(state | {"encoder.bias_hh_l0": torch.zeros(4 * width)})
        self.encoder.bias_hh_l0.requires_grad_(False)

    def encode(self, contexts: Tensor) -> tuple[Tensor, Tensor, State]:
        real = contexts != PAD
        inputs = self.embedding(contexts.clamp_min(0))
        packed = rnn.pack_padded_sequence(inputs, real.sum(1).cpu(), True, enforce_sorted=False)
        memory, state = self.encoder(packed)
        return rnn.pad_packed_sequence(memory, batch_first=True)[0], real, state

    def forward(
        self, inputs: Tensor, memory: Tensor, real: Tensor, state: State
    ) -> tuple[Tensor, State]:
        states, state = self.writer(self.embedding(inputs.clamp_min(0)), state)
        scores = states.bmm(memory.transpose(1, 2)).masked_fill(~real[:, None], -torch.inf)
        attended = scores.softmax(dim=2).bmm(memory)
        return self.output(self.combine(torch.cat([states, attended], dim=2)).tanh()), state

    def token_losses(self, targets: Tensor, encoded: tuple) -> Tensor:
        """Minus each target's log-probability, and 0 on padding."""
        logits, _ = self(functional.pad(targets[:, :-1], (1, 0), value=self.start), *encoded)
        losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return losses.view_as(targets)

    @torch.no_grad()
    def write(self, encoded: tuple, limit: int, greedy: bool = False) -> Tensor:
        memory, real, state = encoded
        first = torch.full((len(memory), 1), self.start, device=memory.device)
        return write(
            lambda tokens, last: self(tokens, memory, real, last),
            first,
            state,
            self.end,
            limit,
            greedy,
        )

    def loss(
        self,
        encoded: tuple,
        references: Tensor,
        responses: Tensor,
        advantages: Tensor,
        alpha: float,
    ) -> Tensor:
        mle = self.token_losses(references, encoded).sum() / (references != PAD).sum()
        weighted = advantages[:, None] * self.token_losses(responses, encoded)
        return mle + alpha * weighted.sum() / (responses != PAD).sum()


class PlainTrainer:
    def __init__(self, model: PlainSeq2Seq, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._optimiser = torch.optim.Adam(model.parameters(), settings.train.learning_rate)
        self._earlier: deque[float] = deque(maxlen=20)

    def step(self, batch: Batch, score: Callable[[Sequences], np.ndarray]) -> int:
        """Returns how many tokens it sampled."""
        model, device = self._model, self._model.output.weight.device
        encoded = model.encode(padded(batch.contexts, device))
        responses = model.write(encoded, self._settings.data.max_response)
        rewards = torch.tensor(score(unpadded(responses)), device=device)
        advantages = rewards - np.mean(self._earlier) if self._earlier else rewards * 0
        self._earlier.append(float(rewards.mean()))
        references, alpha = padded(batch.references, device), self._settings.loss.alpha
        self._optimiser.zero_grad()
        model.loss(encoded, references, responses, advantages, alpha).backward()
        self._optimiser.step()
        return int((responses != PAD).sum())
