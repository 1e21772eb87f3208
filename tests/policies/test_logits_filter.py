import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raydialog.config.settings import SamplingSettings
from raydialog.policies.decoding import LogitsFilter

END = 0
LOGITS = torch.tensor([[0.05, 0.5, 0.25, 0.15, 0.04, 0.01]]).log()


def support(logits, keys=None, sampled=None, **settings):
    logits_filter = LogitsFilter(
        SamplingSettings(**settings), torch.arange(logits.shape[1]) == END, 0
    )
    keys = torch.arange(len(logits)) if keys is None else keys
    return logits_filter(logits, keys, sampled).isfinite()


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"top_k": 2}, [1, 2]),
        ({"top_k": 60}, [0, 1, 2, 3, 4, 5]),
        ({"top_p": 0.4}, [1]),
        ({"top_p": 0.8}, [1, 2, 3]),  # 0.5 + 0.25 is short of 0.8.
        ({"min_p": 0.09}, [0, 1, 2, 3]),  # At least 0.09 x 0.5 = 0.045.
        ({"top_k": 2, "top_p": 0.6}, [1]),  # 0.5 is two thirds of what top-k leaves.
    ],
)
def test_truncation(settings, kept):
    assert support(LOGITS, **settings)[0].nonzero()[:, 0].tolist() == kept


def test_a_token_that_was_sampled_stays_possible():
    assert support(LOGITS, sampled=torch.tensor([5]), top_k=1)[0].nonzero()[:, 0].tolist() == [1, 5]


def test_the_mask_hides_its_share_of_tokens_but_never_the_end():
    kept = support(torch.zeros(400, 500), keys=torch.arange(400) * 160, mask=0.3)
    assert kept[:, END].all()
    assert kept[:, 1:].float().mean() == pytest.approx(0.7, abs=0.01)
    assert len(kept.unique(dim=0)) == 400


def test_a_constrained_mask_only_moves_probability_between_plausible_tokens():
    kept = support(LOGITS.expand(200, -1), mask=0.5, min_p=0.2)
    assert not kept[:, [0, 4, 5]].any()
    assert 0.4 < kept[:, 1].float().mean() < 0.8


@given(
    seed=st.integers(0, 1000),
    mask=st.floats(0, 0.99),
    min_p=st.floats(0, 1),
    top_p=st.floats(1e-9, 1),
    top_k=st.none() | st.integers(1, 9),
)
def test_something_is_always_left_to_draw(seed, mask, min_p, top_p, top_k):
    settings = {"mask": mask, "min_p": min_p, "top_p": top_p, "top_k": top_k}
    logits = 5 * torch.randn(30, 7, generator=torch.Generator().manual_seed(seed))
    assert support(logits, **settings).any(dim=1).all()
