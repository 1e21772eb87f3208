import pytest
import torch
from torch import nn

from raydialog.policies.huggingface.transformer import LargeOutputLayer
from raydialog.policies.output import OutputLayer
from raydialog.policies.recurrent.output import Bf16OutputLayer, Float32OutputLayer

KINDS = [
    (OutputLayer, torch.float32, 1e-5),
    (OutputLayer, torch.bfloat16, 2e-2),
    (LargeOutputLayer, torch.bfloat16, 2e-2),
    (Float32OutputLayer, torch.float32, 1e-5),
    (Bf16OutputLayer, torch.bfloat16, 1e-2),
]


def gradients(log_probs, weights, inputs):
    return torch.autograd.grad((log_probs * weights).sum(), inputs)


@pytest.mark.parametrize(("kind", "dtype", "error"), KINDS)
@pytest.mark.parametrize(("width", "words"), [(8, 9000), (71, 8999)])
@pytest.mark.parametrize("reshape", [None, lambda span, logits: logits + 1])
@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_it_matches_log_softmax_across_chunks(
    kind, dtype, error, width, words, reshape, temperature
):
    torch.manual_seed(0)
    layer, features = nn.Linear(width, words), torch.randn(301, width, requires_grad=True)
    targets, weights = torch.randint(words, (301,)), torch.randn(301)
    inputs = [features, *layer.parameters()]
    output = kind(layer, dtype)
    output.least_chunk = 101
    assert len(output.spans(301)) > 1

    fast = output.predict(features, targets, temperature, reshape).log_probs
    plain = (layer(features) / temperature).log_softmax(1)[torch.arange(301), targets]
    pairs = zip(gradients(fast, weights, inputs), gradients(plain, weights, inputs), strict=True)
    for ours, theirs in [(fast, plain), *pairs]:
        assert (ours - theirs).norm() < error * theirs.norm()


def test_a_frozen_layer_with_no_bias_still_passes_the_gradient_down():
    layer = nn.Linear(4, 10, bias=False).requires_grad_(False)
    features, targets = torch.randn(3, 4, requires_grad=True), torch.tensor([1, 2, 3])
    fast = OutputLayer(layer, torch.float32).predict(features, targets).log_probs
    plain = -nn.functional.cross_entropy(layer(features), targets, reduction="none")
    torch.testing.assert_close(gradients(fast, 1, features), gradients(plain, 1, features))


@pytest.mark.parametrize(("kind", "dtype", "error"), KINDS)
def test_the_expectation_weighs_rows_by_their_probability(kind, dtype, error):
    torch.manual_seed(0)
    layer, features, table = nn.Linear(4, 11), torch.randn(3, 4), torch.randn(11, 2)
    found = kind(layer, dtype).predict(features, torch.tensor([0, 0, 0])).expectation(table)
    expected = layer(features).softmax(1) @ table
    assert (found - expected).norm() < error * expected.norm()


def test_an_evaluation_keeps_no_probabilities():
    layer, features, targets = nn.Linear(4, 10), torch.randn(3, 4), torch.tensor([1, 2, 3])
    output = OutputLayer(layer, torch.float32)
    with torch.no_grad():
        found = output.predict(features, targets)
    assert not found.probabilities.kept
    assert torch.equal(found.log_probs, output.predict(features, targets).log_probs)


def test_bf16_keeps_the_differences_between_logits_that_are_all_far_from_zero():
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.tensor([[-100.0, 0.0], [-100.0, 0.125]])
    found = LargeOutputLayer(layer, torch.bfloat16).logits(torch.ones(1, 2))[0]
    assert found[1] - found[0] == 0.125


@pytest.mark.parametrize("kind", [OutputLayer, LargeOutputLayer, Bf16OutputLayer])
def test_in_bf16_a_nearly_certain_token_keeps_its_probability_and_its_gradient(kind):
    # 1 / (1 + exp(-7)) is 0.99909, which bf16 would round to 1.
    layer = nn.Linear(2, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[7.0, 0.0], [0.0, 0.0]]), torch.zeros(2)
    found = kind(layer, torch.bfloat16).predict(torch.tensor([[1.0, 0.0]]), torch.tensor([0]))
    assert found.log_probs.item() == pytest.approx(-9.115e-4, rel=1e-2)
    (grad_bias,) = gradients(found.log_probs, 1, layer.bias)
    assert grad_bias.tolist() == pytest.approx([9.11e-4, -9.11e-4], rel=1e-2)
