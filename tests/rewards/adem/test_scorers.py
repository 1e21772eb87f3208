import numpy as np
import pytest
import torch

from raydialog.rewards.adem.features import Features
from raydialog.rewards.adem.fitting import balance
from raydialog.rewards.adem.scorers import Bilinear, Ensemble


def test_the_bilinear_score_is_the_paper_s_formula():
    scorer = Bilinear(2).requires_grad_(False)
    scorer.components.copy_(torch.eye(2))
    scorer.m.copy_(torch.tensor([[0, 1], [2, 0]]))
    scorer.alpha.fill_(4)
    scorer.beta.fill_(10)
    c, y, r = torch.tensor([[[1.0, 2]], [[3, 0]], [[5, 7]]])
    # c'M = (4, 1), so c'Mr = 27;  N is the identity, so y'Nr = 15;  (27 + 15 - 4) / 10
    assert scorer(Features(c, y, r, torch.zeros(1, 0))).item() == pytest.approx(3.8)


def test_the_first_scores_have_the_ratings_mean_and_spread():
    torch.manual_seed(0)
    features, ratings = Features(*torch.randn(4, 200, 60)), torch.rand(200)
    scorer = Bilinear(60)
    scorer.start(features, ratings)
    assert scorer.components.shape == (60, 50)
    torch.testing.assert_close(torch.std_mean(scorer(features)), torch.std_mean(ratings))


def test_an_ensemble_gives_its_mean_and_spread_within_the_scale():
    members = [lambda row: row.response[0, 0], lambda row: row.response[0, 1]]
    shares, lengths = torch.tensor([[0.25, 0.75], [7, 9], [1, 1]]), torch.tensor([[3.0], [3], [0]])
    predicted = Ensemble(members, (1, 5)).predict(Features(shares, shares, shares, lengths))
    # 2 and 4;  both over the top;  an empty response
    assert predicted.scores.tolist() == [3, 5, 1]
    assert predicted.disagreement.tolist() == [1, 0, 0]


def test_balancing_takes_the_length_out_of_the_ratings():
    ratings, lengths = np.array([0, 0, 0, 1, 0, 1, 1, 1]), np.array([2, 2, 2, 2, 9, 9, 9, 9])
    # Each pairing should hold 1/4 of the weight: (1/4) / (3/8) and (1/4) / (1/8).
    assert balance(ratings, lengths) == pytest.approx([2 / 3] * 3 + [2, 2] + [2 / 3] * 3)
