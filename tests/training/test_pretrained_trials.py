import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers

import raydialog
from raydialog.config.loading import load_experiment
from raydialog.data.readers.turns import as_messages
from raydialog.errors import InputError
from raydialog.objectives.estimators import ESTIMATORS
from raydialog.policies.flat import flatten_weights
from raydialog.training.learner import Learner, UpdateInputs
from raydialog.training.measuring import spaced
from raydialog.training.schedule import Step
from raydialog.training.task import Tasks
from raydialog.training.workers import Request, Sampler
from tests.tiny import open_trial, rollouts_of, run_trial, untimed
from tests.tiny_pretrained import (
    HYBRIDS,
    WINDOW,
    plain_log_probs,
    plain_model,
    pretrained_settings,
    pretrained_values,
    save_tiny,
    tiny_policy,
)

FORMS = [("gpt2", None), ("llama", 2), ("t5", None), ("t5", 2)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return cache(lambda kind: save_tiny(tmp_path_factory.mktemp(kind), kind))


@pytest.mark.parametrize(("kind", "lora"), FORMS)
def test_sampler_and_learner_agree_at_temperature_half_with_top_k_3(dialogues, base, kind, lora):
    sampling = {"sampling__temperature": 0.5, "sampling__top_k": 3, "loss__group": 3}
    settings = pretrained_settings(dialogues, base(kind), policy__lora=lora, **sampling)
    task, pairs = Tasks().of(settings), np.arange(4)
    policy = tiny_policy(base(kind), lora=lora)
    weights = flatten_weights(policy)
    weights += 0.05 * torch.randn(len(weights), generator=torch.Generator().manual_seed(0))
    contexts = task.corpus.train.batch(pairs).contexts
    rollouts = Sampler(settings, task, 1).sample(Request((), contexts, 7), weights).rollouts
    found = policy.drawn_log_probs(policy.encode(contexts), rollouts, settings.sampling)
    np.testing.assert_allclose(found.log_probs.detach(), rollouts.log_probs, atol=1e-4)
    assert all((chunk > 0).sum(dim=1).eq(3).all() for chunk in found.probabilities)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(("kind", "lora"), [("gpt2", 2), ("t5", None)])
def test_every_estimator_comes_to_prefer_the_response_that_is_rewarded(
    dialogues, base, estimator, kind, lora
):
    loss = {"loss__estimator": estimator, "loss__group": 2, "loss__kl": 0.1, "loss__mle": 0}
    settings = pretrained_settings(dialogues, base(kind), policy__lora=lora, **loss)
    learner = Learner(settings, task := Tasks().of(settings), 1)
    step, batch = Step(0, np.arange(1), 0, 1, learning_rate=1e-3), task.corpus.train.batch([0])
    rollouts = rollouts_of([[20], [21]], [1, -1], contexts=batch.contexts)
    rollouts = replace(rollouts, greedy_rewards=np.zeros(1, np.float32))

    @torch.no_grad()
    def preference():
        encoded = learner.policy.encode(batch.contexts)
        good, bad = learner.policy.log_probs(encoded, rollouts.responses, np.zeros(2, int))
        return float(good - bad)

    before = preference()
    for _ in range(4):  # A baseline or a critic takes the first step to start.
        advantages = ESTIMATORS[estimator].advantages(rollouts, settings.loss, learner.recent_mean)
        metrics = learner.update(UpdateInputs(step, batch, rollouts, advantages))
    learner.close()
    assert preference() > before + 0.01 and metrics["kl"] > 0


@pytest.mark.parametrize(("kind", "steps"), [("gpt2", 12), *((kind, 30) for kind in HYBRIDS)])
def test_a_reward_rises(dialogues, base, tmp_path, kind, steps):
    loss = {"loss__estimator": "grpo", "loss__group": 8, "loss__mle": 0, "loss__alpha": 1}
    train = {"train__max_steps": steps, "train__learning_rate": 0.02, "train__evaluate_pairs": 16}
    (code := tmp_path / "letters.py").write_text(
        "def letters(contexts, references, responses):\n"
        "    return [sum(map(str.isalpha, response)) for response in responses]"
    )
    reward = {"reward__kind": "function", "reward__function": f"{code}:letters"}
    settings = pretrained_settings(dialogues, base(kind), **loss, **train, **reward)
    first, *_, last = run_trial(settings, tmp_path, cpus=1).rows
    gain = last["sampled_reward"] - first["sampled_reward"]
    assert gain > 2 * np.hypot(first["sampled_reward_error"], last["sampled_reward_error"])


@pytest.mark.parametrize(("kind", "lora"), FORMS)
def test_a_trained_folder_opens_in_every_way(dialogues, base, tmp_path, kind, lora):
    own = shutil.copytree(base(kind), tmp_path / "base")
    settings = pretrained_settings(
        dialogues, str(own), policy__lora=lora, train__learning_rate=0.01
    )
    first, last = run_trial(settings, tmp_path / "trial", cpus=1).rows
    assert last["nll"] < first["nll"]
    folder = shutil.move(tmp_path / "trial" / "model", tmp_path / "moved")
    if not lora:
        shutil.rmtree(own)

    tokenizer, plain = (
        transformers.AutoTokenizer.from_pretrained(folder),
        plain_model(folder, base(kind)),
    )
    messages = [{"role": "user", "content": "w1 w2"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    written = plain.generate(**inputs, max_new_tokens=10, do_sample=False)[0]
    written = written[1 if kind == "t5" else inputs["input_ids"].shape[1] :]
    model = raydialog.load(folder)
    assert model.reply("w1 w2") == tokenizer.decode(written, skip_special_tokens=True).strip()
    corpus = model.corpus()
    for most, expected in (4, last), (None, model.evaluate(corpus, "valid")):
        batch = corpus.valid.batch(spaced(np.arange(len(corpus.valid)), most))
        pairs = zip(batch.contexts, batch.references, strict=True)
        nll = -torch.cat([plain_log_probs(plain, *pair) for pair in pairs]).mean().item()
        assert nll == pytest.approx(expected["nll"], rel=1e-4)

    again = pretrained_settings(dialogues, None, train__start_from=str(folder), train__max_steps=1)
    assert again.train.learning_rate < 1e-3
    assert run_trial(again, tmp_path / "again", cpus=1).rows[0]["nll"] == pytest.approx(last["nll"])


def test_a_folder_opens_from_a_uri(dialogues, base, tmp_path):
    run_trial(pretrained_settings(dialogues, base("gpt2")), tmp_path, cpus=1)
    local, remote = (raydialog.load(f) for f in (tmp_path / "model", (tmp_path / "model").as_uri()))
    assert torch.equal(flatten_weights(local.policy), flatten_weights(remote.policy))


def test_only_adapters_travel_and_are_saved(dialogues, base, tmp_path):
    settings = pretrained_settings(dialogues, base("gpt2"), policy__lora=2)
    trial = run_trial(settings, tmp_path, cpus=1)
    # Two layers of rank 2 x (inputs + outputs) for widths 16-48, 16-16, 16-64 and 64-16.
    assert len(trial.trainer.learner.weights) == 2 * 2 * (64 + 32 + 80 + 80)
    assert [f.name for f in tmp_path.glob("model/*.safetensors")] == ["adapter_model.safetensors"]
    assert pretrained_settings(dialogues, str(tmp_path / "model")).policy.lora == 2


def test_a_resumed_trial_is_the_unbroken_one(dialogues, base, tmp_path):
    more = {"train__max_steps": 4, "train__evaluate_every": 2, "loss__kl": 0.1, "train__lag": 1}
    settings = pretrained_settings(dialogues, base("gpt2"), **more)
    broken = open_trial(settings, tmp_path / "broken", cpus=1)
    broken.advance()
    broken.advance()
    broken.close()
    rows = (run_trial(settings, tmp_path / name, cpus=1).rows for name in ("broken", "whole"))
    assert untimed(next(rows)) == untimed(next(rows))


def test_a_context_longer_than_the_window_keeps_its_newest_turns(dialogues, base, tmp_path):
    settings = pretrained_settings(dialogues, base("gpt2"), data__max_context=500)
    run_trial(settings, tmp_path, cpus=1)
    model, newest = raydialog.load(tmp_path / "model"), ["w1 w2 w3"] * 20
    assert model.card.data.max_context == WINDOW - 10
    assert model.reply(["w4"] * 100 + newest) == model.reply(["w5"] * 300 + newest)
    context = model.tokenizer.encode_contexts([as_messages([*newest, "w9"])], WINDOW - 10)
    assert model.tokenizer.decode(context)[0].endswith("w1 w2 w3\nUser: w9\nAssistant:")


def test_any_config_gets_gentle_defaults_unless_it_has_its_own():
    def train(*overrides):
        return load_experiment("frames", overrides, search=False).settings.train

    assert train("policy.kind=pretrained", "policy.model=any").learning_rate == 2e-5
    assert train("policy.model=any", "policy.lora=4").learning_rate == 2e-4
    assert (
        train("policy.model=any", "train.learning_rate=0.004").learning_rate
        == train().learning_rate
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"policy__model": "./no/such/folder"}, "no/such/folder: can't load"),
        ({"data__max_response": 99}, "leaves no room for a context"),
        ({"policy__dropout": 0.1}, "policy.dropout is not a setting of this policy.kind"),
    ],
)
def test_bad_settings_give_one_line_before_any_trial(dialogues, base, tmp_path, overrides, message):
    values = pretrained_values(dialogues, base("gpt2"), actors__samplers=0, **overrides)
    with pytest.raises(InputError, match=message) as caught:
        raydialog.train("demo", values, tmp_path / "out")
    assert "\n" not in str(caught.value)
    assert not list(tmp_path.glob("out/*/"))
