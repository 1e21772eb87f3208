"""The GRU and its own backward pass, against torch's."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from raydialog.policies.recurrent.gru import Gru

INPUTS, WIDTH = 3, 5
LENGTHS = st.lists(st.integers(1, 7), min_size=1, max_size=6)


def twins():
    torch.manual_seed(0)
    ours, theirs = Gru(INPUTS, WIDTH).double(), torch.nn.GRU(INPUTS, WIDTH).double()
    theirs.weight_ih_l0, theirs.bias_ih_l0 = ours.input.weight, ours.input.bias
    theirs.weight_hh_l0, theirs.bias_hh_l0 = ours.hidden.weight, ours.hidden.bias
    return ours, theirs


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same_with_gradients(found, expected, leaves):
    assert_close(found, expected)
    direction = torch.randn_like(found)
    assert_close(*(torch.autograd.grad(each, leaves, direction) for each in (found, expected)))


@given(LENGTHS)
def test_every_state_and_gradient_is_torchs(lengths):
    (ours, theirs), inputs, first = (
        twins(),
        random(sum(lengths), INPUTS),
        random(len(lengths), WIDTH),
    )
    found = ours.run(ours.input(inputs), np.array(lengths), first)
    alone = zip(inputs.split(lengths), first.split(1), strict=True)
    expected = torch.cat([theirs(*each)[0] for each in alone])
    assert_same_with_gradients(found, expected, [inputs, first, *ours.parameters()])


@given(LENGTHS)
def test_the_last_states_and_their_gradients_are_torchs(lengths):
    (ours, theirs), inputs = twins(), random(sum(lengths), INPUTS)
    found = ours.last(ours.input(inputs), np.array(lengths))
    expected = torch.cat([theirs(each)[1] for each in inputs.split(lengths)])
    assert_same_with_gradients(found, expected, [inputs, *ours.parameters()])


@torch.no_grad()
def test_one_step_is_torchs():
    (ours, theirs), inputs, hidden = twins(), random(4, INPUTS), random(4, WIDTH)
    assert_close(
        ours.stepper()(ours.input(inputs), hidden), theirs(inputs[None], hidden[None])[1][0]
    )
