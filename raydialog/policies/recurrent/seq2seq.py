"""The LSTM encoder-decoder with attention of Parthasarathi et al. (2021)."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from raydialog.config.policies import RecurrentSettings
from raydialog.data.tokenizers.tokenizer import Tokenizer
from raydialog.policies import kernels
from raydialog.policies.kernels import attention as attention_kernel
from raydialog.policies.kernels import lstm as lstm_kernel
from raydialog.policies.output import OutputLayer
from raydialog.policies.policy import Decoder, Dropout, Encoded, Policy, no_dropout
from raydialog.policies.recurrent import layers
from raydialog.policies.recurrent.layers import Layer, Linear, decoder_inputs, embed
from raydialog.policies.recurrent.output import small_output_layer
from raydialog.sequences import Integers, Sequences

State = tuple[Tensor, Tensor]
# The weights are views of the optimiser's vector, and cuDNN's copy of them takes microseconds.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def run_lstm(
    lstm: nn.LSTM,
    inputs: Float[Tensor, "word input"],
    words: Int[np.ndarray, "position row"],
    first: State,
) -> tuple[Float[Tensor, "position row width"], Float[Tensor, "row width"]]:
    """The hidden state at each real position, and the cell of the rows that reach the last.

    The kernel skips the padding that torch's fused LSTM needs, and projects each word only once.
    `words` names rows of `inputs`, and has -1 for padding. Its own rows are longest first. Padding
    may be on the left only if the LSTM has no biases and the first state is zeros.
    """
    if not kernels.serve(inputs):
        return padded_lstm(lstm, inputs, words, first)
    input_weight, state_weight, *biases = lstm.all_weights[0]
    table = layers.linear(inputs, input_weight, biases[0] + biases[1] if biases else None)
    return _Lstm.apply(table, state_weight, *first, words)


def padded_lstm(lstm: nn.LSTM, inputs: Tensor, words: np.ndarray, first: State) -> State:
    places = torch.from_numpy(words).to(inputs.device)
    padded = inputs[places] * (places >= 0)[:, :, None]
    states, (_, cell) = lstm(padded, (first[0][None], first[1][None]))
    return states, cell[0]


def stepper(lstm: nn.LSTM) -> Callable[[Tensor, State], State]:
    """A function that runs one step of the LSTM, without a gradient."""
    input_weight, state_weight, *biases = weights = lstm.all_weights[0]
    if not kernels.serve(input_weight):
        return lambda inputs, state: torch.lstm_cell(inputs, state, *weights)
    gates_of = layers.frozen(torch.cat([input_weight, state_weight], dim=1), biases[0] + biases[1])

    def step(inputs: Tensor, state: State) -> State:
        gates = gates_of(torch.cat([inputs, state[0]], dim=1))
        hidden, cell = lstm_kernel.advance(gates.numpy(), state[1].numpy())
        return torch.from_numpy(hidden), torch.from_numpy(cell)

    return step


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, table: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor, words: np.ndarray
    ) -> State:
        states, cells = (np.zeros((len(words) + 1, *hidden.shape), np.float32) for _ in range(2))
        states[0], cells[0] = hidden.numpy(), cell.numpy()
        gates = np.empty((np.count_nonzero(words >= 0), len(weight)), np.float32)
        lstm_kernel.forward(
            table.numpy(), weight.T.contiguous().numpy(), words, gates, states, cells
        )
        context.save_for_backward(weight)
        context.kept = table.shape, words, gates, states, cells
        return torch.from_numpy(states[1:]), torch.from_numpy(cells[-1])

    @staticmethod
    def backward(context: Any, grad_states: Tensor, grad_last: Tensor) -> tuple[Tensor | None, ...]:
        (weight,), (shape, words, gates, states, cells) = context.saved_tensors, context.kept
        del context.kept  # The gates are overwritten, so a second pass would be wrong.
        grad_table, grad_cell = np.zeros(shape, np.float32), grad_last.numpy().copy()
        grad_hidden = np.concatenate([np.zeros_like(states[:1]), grad_states.contiguous().numpy()])
        lstm_kernel.backward(
            grad_table, weight.numpy(), words, gates, grad_hidden, cells, grad_cell
        )
        earlier = torch.from_numpy(states[:-1][words >= 0])
        grad_weight = layers.product(torch.from_numpy(gates).T, earlier)
        firsts = torch.from_numpy(grad_hidden[0]), torch.from_numpy(grad_cell)
        return torch.from_numpy(grad_table), grad_weight, *firsts, None


class Seq2Seq(Policy):
    """An LSTM reads the context and another writes, followed by Luong's dot-product attention."""

    def __init__(self, settings: RecurrentSettings, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.start, self.end = tokenizer.start, tokenizer.end
        self.summary_width = settings.width
        self.embedding = nn.Embedding(tokenizer.size, settings.embedding)
        # The encoder's bias is the weight of one more input, which is 1 on real tokens. On padding
        # all inputs are 0 and the state stays 0, so left-padded contexts need no packing.
        self.encoder = nn.LSTM(settings.embedding + 1, settings.width, bias=False)
        self.writer = nn.LSTM(settings.embedding, settings.width)
        self.combine = Linear(2 * settings.width, settings.width)
        self.output = nn.Linear(settings.width, tokenizer.size)
        self.copy_gate = None
        if settings.copying:
            # With tied weights, adding a word's embedding to the features raises its own logit
            # (after Nguyen and Chiang 2018), so copying needs no output layer of its own.
            self.copy_gate = nn.Linear(2 * settings.width, 1)
            nn.init.normal_(self.embedding.weight, std=settings.embedding_scale)
            self.output.weight = self.embedding.weight

    def output_layer(self) -> OutputLayer:
        return small_output_layer(self.output, self.precision)

    def encode(self, contexts: Sequences) -> Encoded:
        """Each token's state, where each context starts among those, and the final states.

        A copying model keeps each token's embedding beside its state.
        """
        distinct, words = np.unique(contexts.tokens, return_inverse=True)
        inputs = nn.functional.pad(embed(self.embedding, self.tensor(distinct)), (0, 1), value=1.0)
        firsts = contexts.lengths.max() - contexts.lengths
        grid, places = _grid(contexts, contexts.positions + firsts[contexts.rows], words)
        zeros, rows = inputs.new_zeros(len(contexts), self.summary_width), self.tensor(places)
        states, cell = run_lstm(self.encoder, inputs, grid, (zeros, zeros))
        memory = states.transpose(0, 1).index_select(0, rows)
        if self.copy_gate:
            read = nn.functional.embedding(self.tensor(grid.T[places].clip(0)), inputs[:, :-1])
            memory = torch.cat([memory, read], dim=2)
        return memory, self.tensor(firsts), states[-1, rows], cell[rows]

    def summary(self, encoded: Encoded) -> Float[Tensor, "context width"]:
        return encoded[2]

    def features(
        self, encoded: Encoded, responses: Sequences, rows: Integers, dropout: Dropout = no_dropout
    ) -> Float[Tensor, "token width"]:
        memory, firsts, hidden, cell = encoded
        tokens = decoder_inputs(responses, self.start).tokens
        words = np.arange(len(tokens))
        if dropout is no_dropout:  # Each word's share of the gates is then the same everywhere.
            tokens, words = np.unique(tokens, return_inverse=True)
        inputs = dropout(embed(self.embedding, self.tensor(tokens)))
        grid, places = _grid(responses, responses.positions, words)
        order = self.tensor(rows[np.argsort(places)])
        first = hidden.index_select(0, order), cell.index_select(0, order)
        states, _ = run_lstm(self.writer, inputs, grid, first)
        real = self.tensor(responses.positions * len(responses) + places[responses.rows])
        states, contexts = (
            states.flatten(0, 1).index_select(0, real),
            self.tensor(rows[responses.rows]),
        )
        return dropout(self.attended(states, contexts, dropout(memory), firsts, self.combine))

    def decoder(self, encoded: Encoded, rows: Tensor) -> "_LstmDecoder":
        return _LstmDecoder(self, encoded, rows)

    def attended(
        self, states: Tensor, contexts: Tensor, memory: Tensor, firsts: Tensor, combine: Layer
    ) -> Tensor:
        both = torch.cat([states, attend(states, contexts, memory, firsts)], dim=1)
        if not self.copy_gate:
            return combine(both).tanh()
        both, words = both.tensor_split([self.combine.in_features], dim=1)
        return combine(both).tanh() + nn.functional.softplus(self.copy_gate(both)) * words


def _grid(sequences: Sequences, positions: Integers, values: Integers) -> tuple[Integers, Integers]:
    """The tokens' values by position and row, longest row first; and each sequence's row."""
    places = np.argsort(np.argsort(-sequences.lengths, kind="stable"))
    grid = np.full((sequences.lengths.max(), len(sequences)), -1)
    grid[positions, places[sequences.rows]] = values
    return grid, places


class _LstmDecoder(Decoder):
    def __init__(self, policy: Seq2Seq, encoded: Encoded, contexts: Tensor) -> None:
        self._policy, self._contexts = policy, contexts
        self._memory, self._firsts = encoded[:2]
        self._state = encoded[2][contexts], encoded[3][contexts]
        self._embeddings, self._write = policy.embedding.weight, stepper(policy.writer)
        self._combine = policy.combine.frozen()

    def step(self, tokens: Tensor | None) -> Tensor:
        if tokens is None:
            tokens = torch.full_like(self._contexts, self._policy.start)
        inputs = self._embeddings.index_select(0, tokens)
        self._state = self._write(inputs, self._state)
        return self._policy.attended(
            self._state[0], self._contexts, self._memory, self._firsts, self._combine
        )

    def keep(self, rows: Tensor) -> None:
        self._state = self._state[0].index_select(0, rows), self._state[1].index_select(0, rows)
        self._contexts = self._contexts.index_select(0, rows)


def attend(
    queries: Float[Tensor, "query width"],
    contexts: Int[Tensor, " query"],
    memory: Float[Tensor, "context position wider"],
    firsts: Int[Tensor, " context"],
) -> Float[Tensor, "query wider"]:
    """Each query's weighted sum of its context's memory, from its first real position on.

    The weights come from as many of the memory's columns as a query has.
    """
    if extra := memory.shape[2] - queries.shape[1]:
        queries = torch.nn.functional.pad(queries, (0, extra))
    run = _Attend.apply if kernels.serve(queries) else padded_attention
    return run(queries, contexts, memory, firsts)


def padded_attention(queries: Tensor, contexts: Tensor, memory: Tensor, firsts: Tensor) -> Tensor:
    keys = memory.index_select(0, contexts)
    padding = torch.arange(memory.shape[1], device=memory.device) < firsts[contexts, None]
    scores = keys.bmm(queries[:, :, None])[:, :, 0].masked_fill(padding, -torch.inf)
    return scores.softmax(dim=1)[:, None].bmm(keys)[:, 0]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        arrays = [tensor.contiguous().numpy() for tensor in inputs]
        attended, weights = attention_kernel.forward(*arrays)
        context.kept = weights, *arrays
        return torch.from_numpy(attended)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        grad_queries, grad_memory = attention_kernel.backward(
            gradient.contiguous().numpy(), *context.kept
        )
        return torch.from_numpy(grad_queries), None, torch.from_numpy(grad_memory), None
