"""The KL of whole replies from the policy that policy-gradient training began with."""

import numpy as np
import pytest
import torch

from raydialog.config.settings import SamplingSettings
from raydialog.policies.decoding import Decoding
from raydialog.sequences import Sequences
from raydialog.training.reply_kl import reply_kl
from tests.enumeration import END, every_response, response_log_probs, small_policy
from tests.tiny import open_trial, run_trial, tiny_settings, untimed

CHECKED = {"checks__long__kind": "length", "checks__long__target": 8}


@torch.no_grad()
def test_it_averages_to_the_divergence_over_every_reply():
    policy, reference, context = small_policy(seed=0), small_policy(seed=1), [2, 3]
    now, then = (response_log_probs(p, context, every_response(4, 3)) for p in (policy, reference))
    exact, spread = (now.exp() * (now - then)).sum(), (now.exp() * (now - then) ** 2).sum().sqrt()
    contexts, sampling = Sequences.of([context] * 4000), SamplingSettings()
    drawn = policy.generate(policy.encode(contexts), 3, Decoding(sampling=sampling, seed=0))
    found = reply_kl(policy, reference, [drawn.as_rollouts(contexts, [END], 0)], 1.0, 1)
    error = 4 * spread.item() / np.sqrt(4000)
    assert found == pytest.approx(exact.item(), abs=error) and exact > 5 * error


@pytest.mark.parametrize("overrides", [{}, {"loss__alpha": 0}, {"sampling__top_k": 4}])
def test_it_starts_where_pretraining_ends_and_repeats_after_a_resume(
    dialogues, tmp_path, overrides
):
    given = {"train__epochs": 4, "loss__pretrain_epochs": 2, **CHECKED, **overrides}
    settings = tiny_settings(dialogues, **given)
    rows = run_trial(settings, tmp_path / "whole").rows
    assert "reply_kl" not in rows[0] and rows[1]["reply_kl"] == pytest.approx(0, abs=1e-5)
    assert 1e-3 < rows[3]["reply_kl"] != rows[2]["reply_kl"]
    for _ in rows:
        trial = open_trial(settings, tmp_path / "broken")
        trial.advance()
        trial.close()
    assert untimed(trial.rows) == untimed(rows)


def test_a_conversation_has_it_too(dialogues, tmp_path):
    (code := tmp_path / "partner.py").write_text("def answer(messages):\n    return 'w1 w2'\n")
    partner = {"partner__kind": "function", "partner__function": f"{code}:answer"}
    reward = {"reward__kind": "length", "reward__target": 8, "partner__max_turns": 2}
    given = {"loss__pretrain_epochs": 1, **partner, **reward, **CHECKED}
    first, last = run_trial(tiny_settings(dialogues, **given), tmp_path / "out").rows
    assert first["reply_kl"] == pytest.approx(0, abs=1e-5) and last["reply_kl"] > 1e-3
