"""TRL samples and scores one batch; both sides then take their loss and gradient on it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset

from raydialog.data.corpus import Batch
from raydialog.objectives.estimators import ESTIMATORS
from raydialog.objectives.losses import policy_loss
from raydialog.sequences import Sequences
from raydialog.training import learner as learner_module
from raydialog.training.learner import Learner, UpdateInputs
from raydialog.training.schedule import Step
from raydialog.training.task import Tasks
from tests.tiny import rollouts_of
from tests.tiny_pretrained import pretrained_settings, save_tiny

GROUP, CLIP = 4, 0.2
PROMPTS = ["User: w1\nAssistant:", "User: w2 w3 w4 w5\nAssistant:", "User: w6 w7\nAssistant:"]
REWARDS = [0.1, 0.9, 0.4, -0.3, 2.0, 2.0, 2.0, 2.0, 0.0, 1.0, 1.0, 5.0]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def their_trainer(name, model, folder, limit, **options):
    config = getattr(trl, f"{name}Config")(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        report_to="none",
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        per_device_train_batch_size=len(REWARDS),
        num_generations=GROUP,
        max_completion_length=limit,
        epsilon=CLIP,
        num_iterations=2,  # So that it keeps the log-probabilities of the weights that sampled.
        generation_kwargs={"sequence_bias": {(0,): 4.0}},  # So that lengths vary.
        **options,
    )
    prompts = Dataset.from_dict({"prompt": PROMPTS})
    trainer = getattr(trl, f"{name}Trainer")(model, lambda **_: REWARDS, config, prompts)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def unpadded(inputs, name):
    rows = zip(inputs[f"{name}_ids"], inputs[f"{name}_mask"].bool(), strict=True)
    return Sequences.of(tokens[real].tolist() for tokens, real in rows)


def our_work(inputs, loss):
    responses = unpadded(inputs, "completion")
    contexts = unpadded(inputs, "prompt").take(np.arange(len(PROMPTS)) * GROUP)
    if "old_logps" in inputs:  # RLOO's are sums, which are tokens' only for one-token responses.
        sampled = inputs["old_logps"].numpy()[responses.rows]
    else:
        sampled = inputs["old_per_token_logps"][inputs["completion_mask"].bool()].numpy()
    rollouts = replace(rollouts_of(responses, REWARDS, contexts=contexts), log_probs=sampled)
    advantages = ESTIMATORS[loss.estimator].advantages(rollouts, loss, None)
    step = Step(0, np.arange(len(PROMPTS)), mle=0, alpha=1, learning_rate=0)
    return UpdateInputs(step, Batch(contexts, contexts), rollouts, advantages)


@pytest.mark.parametrize(
    ("name", "limit", "moved", "clip", "kl"),
    [
        ("GRPO", 8, False, None, 0.0),
        ("GRPO", 8, False, CLIP, 0.0),
        ("GRPO", 8, True, CLIP, 0.0),
        ("GRPO", 8, True, CLIP, 0.3),
        ("RLOO", 8, False, None, 0.0),
        ("RLOO", 1, True, CLIP, 0.0),  # TRL clips a whole response's ratio, and we a token's.
    ],
)
def test_loss_and_gradient_are_trl_s(
    dialogues, tmp_path, monkeypatch, name, limit, moved, clip, kl
):
    # Not GPT-2: TRL pads on the left without positions, which only relative ones can bear.
    model = save_tiny(tmp_path / "model", "llama")
    trainer = their_trainer(name, model, tmp_path, limit, beta=kl, temperature=0.7)
    batch = [{"prompt": prompt} for prompt in PROMPTS for _ in range(GROUP)]
    inputs = trainer._generate_and_score_completions(batch)
    assert limit == 1 or len(set(inputs["completion_mask"].sum(dim=1).tolist())) > 2

    settings = pretrained_settings(
        dialogues,
        model,
        loss__estimator="grpo" if name == "GRPO" else "leave_one_out",
        loss__average="tokens" if name == "GRPO" else "responses",
        loss__group=GROUP,
        loss__clip=clip,
        loss__kl=kl,
        loss__passes=2,
        sampling__temperature=0.7,
        train__micro_batches=2,
    )
    learner, losses = Learner(settings, Tasks().of(settings), 1), []
    ours, theirs = learner.policy.model, dict(trainer.model.named_parameters())
    with torch.no_grad():
        for key, parameter in theirs.items() if moved else ():
            parameter += 0.05 * torch.randn_like(parameter)
            ours.get_parameter(key).copy_(parameter)

    def recorded(*arguments, **options):
        loss, metrics = policy_loss(*arguments, **options)
        losses.append(loss)
        return loss, metrics

    monkeypatch.setattr(learner_module, "policy_loss", recorded)
    learner.add_gradients(replace(our_work(inputs, settings.loss), passes_done=int(moved)))
    learner.close()
    expected = trainer.compute_loss(trainer.model, inputs)
    expected.backward()

    if clip:  # Without it our surrogate is advantage x log-probability, and theirs x ratio.
        assert sum(losses).item() == pytest.approx(expected.item(), rel=1e-4)
    assert (trainer._metrics["train"]["clip_ratio/region_mean"][-1] > 0) == moved
    for key, parameter in theirs.items():
        assert parameter.grad.abs().max() > 1e-3
        found = ours.get_parameter(key).grad
        torch.testing.assert_close(found, parameter.grad, atol=2e-5, rtol=1e-3, msg=key)
