"""The critic's short cuts, against a Q-value for every token."""

import pytest
import torch
from torch.testing import assert_close

from benchmarks.plain import PAD, padded
from benchmarks.plain_hred import PlainCritic, in_plain_layout
from raydialog.sequences import Sequences
from raydialog.training.critics import Critic

SIZES = 7, 3, 4
RESPONSES = Sequences.of([[3, 0], [6], [1, 1, 5, 2]])
TOKENS = torch.tensor(RESPONSES.tokens)


@pytest.fixture
def case():
    """A critic, its features, and its plain replica's Q-values."""
    torch.manual_seed(0)
    critic, plain, conditions = Critic(*SIZES), PlainCritic(*SIZES), torch.randn(3, 6)
    for head in critic.actions, critic.shared:
        torch.nn.init.normal_(head)
    plain.load_state_dict(in_plain_layout(critic.state_dict()))
    responses = padded(RESPONSES, conditions.device)
    table = plain(responses, conditions)[responses != PAD]
    return critic, critic.features(conditions, RESPONSES), table


def test_q_is_the_chosen_tokens_entry(case):
    critic, features, table = case
    assert_close(critic.q_values(features, TOKENS), table[torch.arange(len(TOKENS)), TOKENS])


def test_v_is_the_mean_of_q_under_the_policy(case):
    critic, features, table = case
    policy = torch.randn_like(table).softmax(dim=1)
    assert_close(critic.values(features, policy @ critic.actions), (policy * table).sum(dim=1))


def test_the_spread_is_the_sum_of_squared_deviations(case):
    critic, features, table = case
    assert_close(critic.spread(features), table.var(dim=1, correction=0) * table.shape[1])


def test_a_new_critic_values_everything_at_zero():
    critic = Critic(*SIZES)
    assert not critic.q_values(critic.features(torch.ones(3, 6), RESPONSES), TOKENS).any()
