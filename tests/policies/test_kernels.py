import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from raydialog.policies.decoding import draw, likeliest
from raydialog.policies.output import softmax_
from raydialog.policies.recurrent import layers
from raydialog.policies.recurrent.seq2seq import (
    attend,
    padded_attention,
    padded_lstm,
    run_lstm,
    stepper,
)


@given(seed=st.integers(0, 999), width=st.integers(1, 700), scale=st.sampled_from([0.1, 5, 300]))
def test_softmax_is_torchs(seed, width, scale):
    logits = scale * torch.randn(3, width, generator=torch.Generator().manual_seed(seed))
    logits[:, 1::3] = -torch.inf
    found = softmax_(logits.clone())
    torch.testing.assert_close(found, logits.softmax(dim=1), rtol=2e-5, atol=1e-37)
    assert not found[:, 1::3].any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_softmax_does_not_hide_a_diverged_logit(bad):
    assert softmax_(torch.tensor([[0.0] * 40 + [bad]])).isnan().all()


@given(seed=st.integers(0, 999), width=st.integers(1, 700))
def test_a_draw_inverts_the_cumulative_sum_and_is_always_possible(seed, width):
    generator = np.random.default_rng(seed)
    weights = generator.random((20, width)) * (generator.random((20, width)) < 0.3)
    weights[np.arange(20), generator.integers(width, size=20)] = 1
    probabilities = torch.tensor(weights / weights.sum(axis=1, keepdims=True), dtype=torch.float32)
    uniform = torch.tensor([0, 1 - 2**-24, *generator.random(18)], dtype=torch.float32)
    tokens = draw(probabilities, uniform)[:, None]
    chances, above = probabilities.gather(1, tokens), probabilities.cumsum(1).gather(1, tokens)
    assert (chances > 0).all()
    assert ((above - chances - 1e-6 <= uniform[:, None]) & (uniform[:, None] <= above + 1e-6)).all()


@given(seed=st.integers(0, 999), width=st.integers(1, 700), count=st.integers(1, 9))
def test_the_likeliest_tokens_are_torchs(seed, width, count):
    logits = 5 * torch.randn(3, width, generator=torch.Generator().manual_seed(seed))
    expected = logits.log_softmax(dim=1).topk(min(count, width))
    torch.testing.assert_close(likeliest(logits, min(count, width)), tuple(expected))


def assert_same_with_gradients(ours, theirs, sources):
    torch.testing.assert_close(ours, theirs)
    weights = torch.randn_like(ours)
    gradients = [torch.autograd.grad(found, sources, weights) for found in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@given(rows=st.integers(1, 20), inputs=st.integers(1, 300), outputs=st.integers(1, 200))
def test_a_linear_layer_is_torchs_and_a_row_is_the_same_alone(rows, inputs, outputs):
    torch.manual_seed(0)
    layer, given = layers.Linear(inputs, outputs), torch.randn(rows, inputs, requires_grad=True)
    found, plain = layer(given), nn.Linear.forward(layer, given)
    assert_same_with_gradients(found, plain, [given, *layer.parameters()])
    with torch.no_grad():
        assert torch.equal(layer.frozen()(given[-1:]), found[-1:])


@torch.no_grad()
def test_an_lstms_step_is_torchs():
    lstm, inputs, state = nn.LSTM(5, 42), torch.randn(7, 5), tuple(torch.randn(2, 7, 42))
    expected = torch.lstm_cell(inputs, state, *lstm.all_weights[0])
    torch.testing.assert_close(stepper(lstm)(inputs, state), expected)


@pytest.mark.parametrize("run", [run_lstm, padded_lstm])
@pytest.mark.parametrize("left", [True, False])
@given(lengths=st.lists(st.integers(1, 9), min_size=1, max_size=5), width=st.sampled_from([3, 42]))
def test_the_lstm_is_torchs_on_each_sequence_alone(run, left, lengths, width):
    torch.manual_seed(0)
    lstm, inputs = nn.LSTM(4, width, bias=not left), (4 * torch.randn(6, 4)).requires_grad_()
    lengths = sorted(lengths, reverse=True)
    first = [torch.randn(len(lengths), width).mul(not left).requires_grad_() for _ in range(2)]
    words = torch.randint(6, (lengths[0], len(lengths))).numpy()
    positions = np.arange(lengths[0])[:: -1 if left else 1]
    words[positions[:, None] >= np.array(lengths)] = -1
    states, cell = run(lstm, inputs, words, first)
    ours, theirs = [], []
    for row in range(len(lengths)):
        real = words[:, row] >= 0
        plain, (_, last) = lstm(inputs[words[real, row]], tuple(s[row : row + 1] for s in first))
        ours += [states[real, row], *([cell[row : row + 1]] if real[-1] else [])]
        theirs += [plain, *([last] if real[-1] else [])]
    sources = [inputs, *lstm.parameters(), *([] if left else first)]
    assert_same_with_gradients(torch.cat(ours), torch.cat(theirs), sources)


@given(seed=st.integers(0, 99), longest=st.integers(1, 11), width=st.sampled_from([3, 42]))
def test_attention_is_its_padded_twin(seed, longest, width):
    torch.manual_seed(seed)
    queries, memory = torch.randn(7, width), torch.randn(3, longest, width) / 2
    inputs = queries.requires_grad_(), torch.randint(3, (7,)), memory.requires_grad_()
    inputs += (torch.randint(longest, (3,)),)
    assert_same_with_gradients(attend(*inputs), padded_attention(*inputs), [queries, memory])


@pytest.fixture(autouse=True, scope="module")
def products_in_the_kernel():
    """Also on processors where training leaves them to torch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("raydialog.policies.kernels.matmul.BEATS_LIBRARY", True)
        yield
