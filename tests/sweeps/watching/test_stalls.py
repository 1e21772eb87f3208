"""The notice that a trial can't be learning."""

import pytest

import raydialog
from raydialog.config.settings import LossSettings
from raydialog.sweeps.watching.stalls import StallWatch, why_stalled
from tests.tiny import tiny_values

GRPO = LossSettings(estimator="grpo", group=2)


def steps(rewards, first=1, **metrics):
    metrics = {"reward_std": 1, "frac_reward_zero_std": 0.5, "grad_norm": 1} | metrics
    return [{"step": step, "reward": r, **metrics} for step, r in enumerate(rewards, first)]


@pytest.mark.parametrize(
    ("rows", "loss", "said"),
    [
        (steps([2, 2], reward_std=0), LossSettings(), "every reply got the reward 2;"),
        (steps([1, 2], frac_reward_zero_std=1), GRPO, "the replies to each prompt"),
        (steps([1, 2], grad_norm=0), GRPO, "the gradient was 0"),
        # A moving average compares across prompts and across steps.
        (steps([1, 2], frac_reward_zero_std=1), LossSettings(group=2), None),
        (steps([1, 2], reward_std=0), LossSettings(), None),
        (steps([1, 1]), GRPO, None),
    ],
)
def test_the_reason(rows, loss, said):
    why = why_stalled(rows, loss)
    assert why.startswith(said) if said else why is None


def test_it_takes_ten_steps_in_a_row_and_is_said_once():
    watch, equal = StallWatch(GRPO), {"frac_reward_zero_std": 1}
    assert watch.notice(steps([1] * 9, **equal) + steps([1], 10)) is None
    assert watch.notice(steps([1] * 6, 11, **equal)) is None
    assert watch.notice(steps([1] * 6, 11, **equal)) is None  # The same steps, made again.
    assert watch.notice(steps([1] * 6, 17, **equal)).startswith("from step 11 to 20, the replies")
    assert watch.notice(steps([1] * 20, 23, **equal)) is None


@pytest.mark.parametrize("reads_the_reply", [False, True])
def test_a_reward_that_ignores_the_reply_is_named(dialogues, tmp_path, caplog, reads_the_reply):
    def reward(prompts, completions, **_):
        return [float(len(str(each))) for each in (completions if reads_the_reply else prompts)]

    config = tiny_values(dialogues, actors__samplers=0, loss__estimator="grpo", loss__group=2)
    del config["reward.kind"]
    summary = raydialog.train(config, out=tmp_path, rewards=reward).summary
    said = "is learning nothing from its reward: from step 1 to 10, the replies to each"
    assert (said in caplog.text) != reads_the_reply
    assert summary.startswith("Nothing was learned from the reward in seed=0") != reads_the_reply


def test_steps_without_a_reward_are_no_stall():
    steps = [{"step": step, "loss": 1.0, "grad_norm": 0.0} for step in range(1, 30)]
    assert StallWatch(LossSettings()).notice(steps) is None
