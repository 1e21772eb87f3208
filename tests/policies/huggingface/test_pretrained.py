import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from raydialog.config.policies import PretrainedSettings
from raydialog.config.settings import SamplingSettings
from raydialog.data.readers.turns import as_messages
from raydialog.data.tokenizers.pretrained import SubwordTokenizer
from raydialog.errors import InputError
from raydialog.policies import output
from raydialog.policies.decoding import Beams, Greedy, Sampled, decode
from raydialog.policies.families import family_of
from raydialog.policies.flat import flatten_gradients, flatten_weights
from raydialog.policies.huggingface import sizes
from raydialog.policies.huggingface.agreement import plain_policy
from raydialog.policies.huggingface.causal import Causal
from raydialog.policies.huggingface.layers import masked_attention
from raydialog.policies.huggingface.plain import PlainCausal
from raydialog.policies.onednn import linear, packing_weights, shifted_product
from raydialog.policies.placement import Placement
from raydialog.sequences import Sequences
from tests.enumeration import beam_scores
from tests.tiny_pretrained import HYBRIDS, plain_log_probs, plain_model, save_tiny, tiny_policy

OPTIONS = {"granite": {"logits_scaling": 4.0}}
KINDS = ["gpt2", "llama", "granite", "t5", "bart", *HYBRIDS]
CONTEXTS = Sequences.of([[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15]])
# Token 0 is both the end and the padding.
RESPONSES = Sequences.of([[20, 21, 0], [0], [22, 23, 24, 25, 26], [27, 0]])
ROWS = np.array([2, 0, 0, 1])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(
        lambda kind: save_tiny(tmp_path_factory.mktemp(kind), kind, **OPTIONS.get(kind, {}))
    )


@pytest.fixture(scope="module")
def policy(folder):
    return cache(lambda kind: tiny_policy(folder(kind)))


def log_probs(policy, contexts, responses, rows):
    features = policy.features(policy.encode(contexts), responses, rows)
    return policy.output_layer().predict(features, policy.tensor(responses.tokens)).log_probs


@pytest.mark.parametrize("kind", KINDS)
def test_log_probs_and_gradients_are_the_model_s_own_on_each_pair_alone(folder, kind):
    ours, plain = tiny_policy(folder(kind)), plain_model(folder(kind))
    pairs = zip(CONTEXTS.take(ROWS), RESPONSES, strict=True)
    expected = torch.cat([plain_log_probs(plain, *pair) for pair in pairs])
    flatten_gradients(ours)
    found = log_probs(ours, CONTEXTS, RESPONSES, ROWS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(found))
    (found @ weights).backward()
    (expected @ weights).backward()
    for name, parameter in plain.named_parameters():
        gradient = ours.model.get_parameter(name).grad
        torch.testing.assert_close(gradient, parameter.grad, atol=2e-4, rtol=1e-3, msg=name)


def gradient(policy, contexts=CONTEXTS):
    flat = flatten_gradients(policy)
    found = log_probs(policy, contexts, RESPONSES, ROWS)
    (found @ torch.linspace(-1, 2, len(found))).backward()
    assert flat.norm() > 0.1
    return flat


def with_random_adapters(folder, lora, **settings):
    policy = tiny_policy(folder, lora=lora, **settings)
    if lora:
        flatten_weights(policy).normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    return policy


@pytest.mark.parametrize(("kind", "lora"), [("gpt2", None), ("llama", None), ("llama", 2)])
def test_the_fast_path_and_the_plain_one_give_the_same_gradients(folder, kind, lora):
    fast, other = (with_random_adapters(folder(kind), lora) for _ in range(2))
    plain = plain_policy(other.model, other.adapters, SubwordTokenizer.read(folder(kind)))
    assert (type(fast), type(plain)) == (Causal, PlainCausal)
    alike = Sequences.of([[5, 6, 7, 8, 9], [5, 6], [5, 6, 7, 3]])  # The fast path reads 5, 6 once.
    torch.testing.assert_close(gradient(fast, alike), gradient(plain, alike), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "lora"), [("llama", None), ("llama", 2), ("t5", None), ("gemma2", None)]
)
def test_computing_activations_and_logits_again_changes_no_gradient(
    folder, monkeypatch, kind, lora
):
    policy, calls = with_random_adapters(folder(kind), lora), []
    layers = sizes.blocks_of(policy)[0].modules()
    first = next(each for each in layers if "Norm" in type(each).__name__)
    first.register_forward_pre_hook(lambda *_: calls.append(None))
    kept, once = gradient(policy), len(calls)
    monkeypatch.setattr(sizes, "activation_room", lambda *_: 0)
    monkeypatch.setitem(output.KEPT_PROBABILITIES, "cpu", 0)
    torch.testing.assert_close(gradient(policy), kept, atol=1e-5, rtol=1e-4)
    assert len(calls) == 3 * once


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_contexts_that_share_most_tokens_give_the_plain_paths_gradients(folder, kind):
    fast, other = (tiny_policy(folder(kind)) for _ in range(2))
    plain = plain_policy(other.model, other.adapters, SubwordTokenizer.read(folder(kind)))
    system = list(range(30, 50))
    alike = Sequences.of([[*system, 7, 8, 9], system[:-2], [*system, 7, 3]])
    torch.testing.assert_close(gradient(fast, alike), gradient(plain, alike), atol=1e-4, rtol=1e-3)


def test_a_frozen_base_in_bf16_takes_the_fast_path(folder):
    family = family_of(PretrainedSettings(model=folder("llama"), lora=2))
    assert type(family.build(family.tokenizer(), placement=Placement("cpu", "bf16"))) is Causal


def test_attention_in_bf16_is_close_though_the_keys_share_a_large_offset():
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 2, 2, 200, 16).bfloat16()
    keys, mask = keys + 50, torch.full((200, 200), -torch.inf).triu(1)
    expected = masked_attention(queries.float(), keys.float(), values.float(), mask, None)
    found = masked_attention(queries, keys, values, mask.bfloat16(), None)
    torch.testing.assert_close(found.float(), expected, atol=0.03, rtol=0)


def test_adapters_on_the_embeddings_learn(folder):
    policy = with_random_adapters(folder("gpt2"), 2, lora_targets="wte")
    assert gradient(policy)[-2 * 16 :].all()  # The second factor, which every token passes through.


rows_of_tokens = st.lists(
    st.lists(st.integers(0, 99), min_size=1, max_size=9), min_size=3, max_size=3
)


@pytest.mark.parametrize("kind", ["llama", "t5", "lfm2"])
@settings(max_examples=15)
@given(contexts=rows_of_tokens, responses=rows_of_tokens)
def test_a_context_gives_the_same_alone_and_beside_others(policy, kind, contexts, responses):
    contexts, responses, first = Sequences.of(contexts), Sequences.of(responses), np.array([0])
    together = log_probs(policy(kind), contexts, responses, np.arange(3))
    alone = log_probs(policy(kind), contexts.take(first), responses.take(first), first)
    torch.testing.assert_close(together[: len(alone)], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_the_first_end_token_gets_gradient_though_it_is_also_the_padding(folder, kind):
    policy = tiny_policy(folder(kind))
    assert policy.end == policy.model.config.pad_token_id
    before = log_probs(policy, CONTEXTS, RESPONSES, ROWS)[2]  # The end of [20, 21, end].
    before.backward()
    torch.optim.SGD(policy.parameters(), lr=1e-3, maximize=True).step()
    assert log_probs(policy, CONTEXTS, RESPONSES, ROWS)[2] > before + 1e-3


def ending_often(folder):
    """So that rows are dropped at different times."""
    policy = tiny_policy(folder)
    policy.output.bias = torch.nn.Parameter(torch.zeros(len(policy.output.weight)))
    policy.output.bias.data[policy.end] = 3.5
    return policy


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_sampling_agrees_with_teacher_forcing_as_responses_end(folder, kind):
    policy, rows = ending_often(folder(kind)), np.array([0, 0, 0, 1, 2, 2, 2, 2] * 2)
    search = Sampled(policy, rows, 40, SamplingSettings(), seed=0)
    decode(policy, policy.encode(CONTEXTS), search)
    responses = search.result().responses
    assert len(set(responses.lengths)) > 3
    forced = log_probs(policy, CONTEXTS, responses, rows)
    np.testing.assert_allclose(search.result().log_probs, forced, atol=1e-4)


@pytest.mark.parametrize("way", ["greedy", "masked", "beams"])
@torch.no_grad()
def test_a_response_stops_at_any_of_the_model_s_end_tokens(tmp_path, way):
    policy = tiny_policy(save_tiny(tmp_path, "llama", eos_token_id=[0, 7]))
    policy.output.bias = torch.nn.Parameter(torch.zeros(len(policy.output.weight)))
    policy.output.bias.data[7] = 30
    search = {
        "greedy": Greedy(policy, np.arange(3), 5),
        "masked": Sampled(policy, np.arange(3), 5, SamplingSettings(mask=0.9), seed=0),
        "beams": Beams(policy, contexts=3, limit=5, width=2, count=1),
    }[way]
    decode(policy, policy.encode(CONTEXTS), search)
    assert list(search.result().responses) == [[7]] * 3


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
@torch.no_grad()
def test_each_beam_scores_what_teacher_forcing_gives_it(policy, kind):
    search = Beams(policy(kind), contexts=3, limit=25, width=3, count=3)
    decode(policy(kind), policy(kind).encode(CONTEXTS), search)
    responses = search.result().responses
    forced = log_probs(policy(kind), CONTEXTS, responses, np.arange(3).repeat(3))
    sums = np.add.reduceat(forced.numpy(), responses.starts)
    np.testing.assert_allclose(beam_scores(search).flatten(), sums, atol=1e-3)


@pytest.mark.parametrize(("kind", "lora"), [("gpt2", None), ("llama", 2), ("t5", None)])
def test_bf16_is_close_to_float32_and_leaves_the_weights_in_float32(folder, kind, lora):
    policy, gradients = tiny_policy(folder(kind), lora=lora), []
    for policy.precision in (torch.float32, torch.bfloat16):
        policy.zero_grad()
        log_probs(policy, CONTEXTS, RESPONSES, ROWS).sum().backward()
        trained = [each for each in policy.parameters() if each.requires_grad]
        gradients.append(torch.cat([each.grad.to_dense().flatten() for each in trained]))
    assert not torch.equal(*gradients)
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99
    with torch.inference_mode():
        search = Sampled(policy, ROWS, 6, SamplingSettings(), seed=0)
        decode(policy, policy.encode(CONTEXTS), search)
        forced = log_probs(policy, CONTEXTS, search.result().responses, ROWS)
    gaps = np.abs(search.result().log_probs - forced.numpy())
    assert gaps.mean() < 0.01 and gaps.max() < 0.05  # A logit near 5 has a bf16 step of 0.03.
    assert {each.dtype for each in policy.parameters()} == {torch.float32}


def test_a_model_that_would_be_computed_wrongly_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\(bert\) can't be a policy: .*depends on later tokens"):
        tiny_policy(save_tiny(tmp_path, "bert"))


def test_a_model_s_own_code_is_never_run(tmp_path):
    config = Path(save_tiny(tmp_path, "gpt2"), "config.json")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    own = {"model_type": "own", "auto_map": auto_map}
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    with pytest.raises(InputError, match="can't load this Hugging Face model"):
        tiny_policy(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_pickled_weights_are_not_opened(tmp_path):
    save_tiny(tmp_path, "gpt2")
    torch.save(plain_model(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"model\.safetensors"):
        tiny_policy(str(tmp_path))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("outputs", [960, 1003])
@pytest.mark.parametrize("rows", [3, 70])
@torch.no_grad()
def test_a_faster_product_is_the_plain_one(rows, outputs, transposed):
    torch.manual_seed(0)
    inputs = torch.randn(2, rows, 600)
    weight, bias = torch.randn(outputs, 600), torch.randn(outputs)
    weight = weight.T.contiguous().T if transposed else weight
    expected = inputs @ weight.T + bias
    torch.testing.assert_close(linear(inputs, weight, bias), expected, atol=1e-3, rtol=0)
    with packing_weights(8):
        torch.testing.assert_close(linear(inputs, weight, bias), expected, atol=1e-3, rtol=0)
        shifted = shifted_product(inputs[0], weight, inputs[0, :, :1]) - inputs[0, :, :1]
        torch.testing.assert_close(shifted + bias, expected[0], atol=1e-3, rtol=0)


def test_only_tokens_that_a_text_can_give_must_be_in_the_model(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder := save_tiny(tmp_path, "gpt2"))
    tokenizer.add_tokens("<image>", special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert len(tiny_policy(folder).output.weight) == len(tokenizer) - 1
    tokenizer.add_tokens("word")
    tokenizer.save_pretrained(folder)
    with pytest.raises(InputError, match="its tokeniser has tokens that the model lacks"):
        tiny_policy(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"]
)
@torch.no_grad()
def test_real_models_are_accepted_and_give_their_own_log_probs(name):
    tokenizer = SubwordTokenizer.read(name)
    contexts = tokenizer.encode_contexts([as_messages("Is it raining?")], 99)
    responses = tokenizer.encode_responses(["Not yet, but take a coat."], 20)
    expected = plain_log_probs(plain_model(name), *contexts, *responses)
    found = log_probs(tiny_policy(name), contexts, responses, np.array([0]))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
