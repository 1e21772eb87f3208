"""The CUDA path against the CPU's. These skip without a GPU."""

import numpy as np
import pytest
import torch

from raydialog.config.policies import PretrainedSettings
from raydialog.config.settings import SamplingSettings
from raydialog.data.tokenizers.pretrained import SubwordTokenizer
from raydialog.policies.decoding import Beams, Greedy, Sampled, decode
from raydialog.policies.families import family_of
from raydialog.policies.flat import flatten_gradients
from raydialog.policies.placement import CPU, Placement
from raydialog.sequences import Sequences
from tests.enumeration import small_policy
from tests.tiny import run_trial, tiny_settings
from tests.tiny_pretrained import HYBRIDS, pretrained_settings, save_tiny
from tests.training.test_learner import Bench, relative_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

CONTEXTS = Sequences.of([[1, 2], [3, 3, 2, 1, 5, 4], [2]])
SHAPED = SamplingSettings(temperature=0.7, top_k=4, top_p=0.9, mask=0.3, min_p=0.01)
SEARCHES = {
    "greedy": lambda policy: Greedy(policy, np.arange(3), 20),
    "sampled": lambda policy: Sampled(policy, np.arange(3).repeat(5), 20, SHAPED, 0),
    "beams": lambda policy: Beams(policy, 3, 20, 4, 4),
}
RECIPES = [
    {},
    {"sampling__mask": 0.3},
    {"policy__kind": "hred", "loss__estimator": "advantage_actor_critic"},
    {"loss__estimator": "grpo", "loss__group": 3, "loss__clip": 0.2, "loss__entropy": 0.1},
]


@pytest.fixture
def exact_products(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("kind", ["lstm", "hred"])
@pytest.mark.parametrize("name", SEARCHES)
def test_decoding_gives_the_cpus_responses(exact_products, kind, name):
    found = []
    for device in ("cpu", "cuda"):
        policy = small_policy(6, kind=kind).to(device)
        decode(policy, policy.encode(CONTEXTS), search := SEARCHES[name](policy))
        found.append(list(search.result().responses))
    assert found[0] == found[1]


@pytest.mark.parametrize("name", SEARCHES)
def test_a_token_costs_no_synchronisation(name):
    policy = small_policy(6).cuda()
    encoded, search = policy.encode(CONTEXTS), SEARCHES[name](policy)
    search.limit = 7  # It first asks which rows have ended after the eighth.
    torch.cuda.set_sync_debug_mode("error")
    try:
        decode(policy, encoded, search)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(search.result().responses) >= 3


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-4), ("auto", 2e-2)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_gradient_is_the_cpus(exact_products, dialogues, recipe, precision, error):
    cpu, pairs = Bench(dialogues, **recipe), np.arange(32)
    gpu = Bench(dialogues, train__device="auto", train__precision=precision, **recipe)
    rollouts, gradients = cpu.rollouts(pairs), []
    for bench in (gpu, cpu):
        bench.set_baseline(0.1)
        gradients.append(bench.gradient(pairs, rollouts, mle=1.0))
    assert gradients[0].is_cuda
    assert relative_error(gradients[0].cpu(), gradients[1]) < error


@pytest.mark.parametrize("name", SEARCHES)
@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", *HYBRIDS])
@torch.inference_mode()
def test_a_pretrained_model_gives_the_cpus_responses(tmp_path, kind, name):
    found, model = [], save_tiny(tmp_path, kind)
    family, tokenizer = family_of(PretrainedSettings(model=model)), SubwordTokenizer.read(model)
    for device in ("cpu", "cuda"):
        policy = family.build(tokenizer, placement=Placement(device))
        decode(policy, policy.encode(CONTEXTS), search := SEARCHES[name](policy))
        found.append(list(search.result().responses))
    assert found[0] == found[1]


@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-3), ("auto", 0.1)])
@pytest.mark.parametrize(
    ("kind", "lora"), [("llama", None), ("llama", 2), ("t5", None), ("gemma2", None)]
)
def test_a_pretrained_model_s_gradient_is_the_cpus(tmp_path, kind, lora, precision, error):
    model, gradients = save_tiny(tmp_path, kind), []
    family = family_of(PretrainedSettings(model=model, lora=lora))
    for placement in (Placement("cuda", precision), CPU):
        policy = family.build(SubwordTokenizer.read(model), placement=placement)
        gradients.append(flatten_gradients(policy))
        policy.log_probs(policy.encode(CONTEXTS), CONTEXTS).sum().backward()
    assert relative_error(gradients[0].cpu(), gradients[1]) < error


@pytest.mark.parametrize("lora", [None, 2])
def test_a_pretrained_trial_learns_and_resumes(dialogues, tmp_path, lora):
    recipe = {"train__device": "cuda", "train__precision": "auto", "train__learning_rate": 0.01}
    recipe |= {"policy__lora": lora, "loss__kl": 0.1, "train__evaluate_every": 4}
    model = save_tiny(tmp_path / "base", "llama")
    for steps in (4, 12):
        settings = pretrained_settings(dialogues, model, **recipe, train__max_steps=steps)
        rows = run_trial(settings, tmp_path / "trial").rows
    assert [row["step"] for row in rows] == [0, 4, 8, 12] and rows[-1]["nll"] < rows[0]["nll"]


@pytest.mark.parametrize("recipe", [*RECIPES, {"train__lag": 2, "loss__kl": 0.1}])
def test_a_trial_learns_and_resumes(dialogues, tmp_path, recipe):
    recipe = recipe | {"train__device": "cuda", "train__precision": "auto", "policy__dropout": 0.1}
    run_trial(tiny_settings(dialogues, **recipe), tmp_path)
    rows = run_trial(tiny_settings(dialogues, train__epochs=6, **recipe), tmp_path).rows
    assert [row["epoch"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert rows[-1]["train_nll"] < rows[0]["train_nll"]
