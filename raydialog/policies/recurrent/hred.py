"""The hierarchical recurrent encoder-decoder of Serban et al. (2016)."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from raydialog.config.policies import RecurrentSettings
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.policies.output import OutputLayer
from raydialog.policies.policy import Decoder, Dropout, Encoded, Policy, no_dropout
from raydialog.policies.recurrent.gru import Gru
from raydialog.policies.recurrent.layers import decoder_inputs, embed
from raydialog.policies.recurrent.output import small_output_layer
from raydialog.sequences import Integers, Sequences


class Hred(Policy):
    """One GRU reads each turn, a second reads the turns' vectors, and a third writes the reply.

    The context's vector gives the writer its first state, and is added to its gates at each step.
    """

    def __init__(self, settings: RecurrentSettings, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.start, self.end, self._markers = tokenizer.start, tokenizer.end, tokenizer.markers
        width = self.summary_width = settings.width
        self.embedding = nn.Embedding(tokenizer.size, settings.embedding)
        self.turn_encoder = Gru(settings.embedding, width)
        self.context_encoder = Gru(width, width)
        self.first_state = nn.Linear(width, width)
        self.condition = nn.Linear(width, 3 * width, bias=False)
        self.writer = Gru(settings.embedding, width)
        self.output = nn.Linear(width, tokenizer.size)

    def output_layer(self) -> OutputLayer:
        return small_output_layer(self.output, self.precision)

    def encode(self, contexts: Sequences) -> Encoded:
        opens = np.isin(contexts.tokens, self._markers)
        opens[contexts.starts] = True  # The oldest turn may have lost its marker to the limit.
        turn_lengths = np.diff(np.flatnonzero(opens), append=len(opens))
        turn_counts = np.bincount(contexts.rows[opens])
        # Far fewer tokens are distinct than there are, so project each once.
        distinct, places = np.unique(contexts.tokens, return_inverse=True)
        gates = self.turn_encoder.input(embed(self.embedding, self.tensor(distinct)))
        turns = self.turn_encoder.last(gates.index_select(0, self.tensor(places)), turn_lengths)
        return (self.context_encoder.last(self.context_encoder.input(turns), turn_counts),)

    def summary(self, encoded: Encoded) -> Float[Tensor, "context width"]:
        return encoded[0]

    def features(
        self, encoded: Encoded, responses: Sequences, rows: Integers, dropout: Dropout = no_dropout
    ) -> Float[Tensor, "token width"]:
        hidden, condition = self.begin(dropout(encoded[0].index_select(0, self.tensor(rows))))
        tokens = self.tensor(decoder_inputs(responses, self.start).tokens)
        gates = self.writer.input(dropout(embed(self.embedding, tokens)))
        gates = gates + condition.index_select(0, self.tensor(responses.rows))
        return dropout(self.writer.run(gates, responses.lengths, hidden))

    def decoder(self, encoded: Encoded, rows: Tensor) -> "_HredDecoder":
        return _HredDecoder(self, *self.begin(encoded[0].index_select(0, rows)))

    def begin(self, contexts: Float[Tensor, "row width"]) -> tuple[Tensor, Tensor]:
        return self.first_state(contexts).tanh(), self.condition(contexts)


class _HredDecoder(Decoder):
    def __init__(self, policy: Hred, hidden: Tensor, condition: Tensor) -> None:
        self._policy, self._hidden, self._condition = policy, hidden, condition
        self._gates, self._write = policy.writer.input.frozen(), policy.writer.stepper()

    def step(self, tokens: Tensor | None) -> Tensor:
        policy = self._policy
        if tokens is None:
            tokens = torch.full((len(self._hidden),), policy.start, device=policy.device)
        gates = self._gates(policy.embedding.weight.index_select(0, tokens))
        self._hidden = self._write(gates.add_(self._condition), self._hidden)
        return self._hidden

    def keep(self, rows: Tensor) -> None:
        self._hidden, self._condition = self._hidden[rows], self._condition[rows]
