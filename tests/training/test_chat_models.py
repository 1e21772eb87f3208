"""Chat models as they really are: templates, end tokens, dates and other people's adapters."""

import copy
import json
import time

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

import raydialog
from raydialog.cli.main import app
from raydialog.terminal import printable
from tests.data.readers.test_cases import CASES
from tests.tiny_pretrained import CHATML, chat_tokenizer, plain_log_probs, plain_model, save_tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CUE = {"add_generation_prompt": True}
QUICK = {
    "data": {"path": CASES / "chats.jsonl", "max_response": 40},
    "train": {"max_steps": 2, "evaluate_pairs": 3, "precision": "float32"},
    "loss.alpha": 0,
    "reward.kind": "overlap",
    "actors.samplers": 0,
}


def save_chat_model(folder, template=CHATML):
    return save_tiny(folder, "llama", chat_tokenizer(template), max_position_embeddings=256)


def run(*arguments, typed=None):
    return CliRunner().invoke(app, list(map(str, arguments)), typed, catch_exceptions=False).stdout


def plain_reply(folder, messages, limit):
    """With whether it ended before the limit."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=limit)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True).strip(), len(tokens) < limit


def test_every_interface_gives_the_reply_of_plain_transformers(tmp_path):
    model = save_chat_model(tmp_path / "base")
    longer = {"policy.model": model, "train.max_steps": 60, "train.learning_rate": 0.02}
    folder = raydialog.train(
        QUICK, longer | {"train.evaluate_every": 60}, tmp_path / "o"
    ).best_model
    messages = [
        {"role": "system", "content": "Be kind. "},
        {"role": "user", "content": "It is hot."},
    ]
    # The base model's own end token is another than its template's.
    expected, has_stopped = plain_reply(folder, messages, 40)
    assert expected and has_stopped
    assert raydialog.load(folder).reply(messages) == expected
    chat = run("chat", folder, "--system", "Be kind. ", typed="Hi.\n/reset\nIt is hot.\n")
    assert chat.splitlines()[-1] == printable(expected)
    (tmp_path / "asked.jsonl").write_text(json.dumps({"prompt": messages}))
    assert json.loads(run("generate", folder, tmp_path / "asked.jsonl"))["response"] == expected


@pytest.mark.parametrize("case", ["system_message", "system_column", "long_chat"])
def test_the_data_command_shows_what_the_model_sees(case):
    arguments = [f"policy.model={SMOL}", "data.max_context=45", "--samples", 99, "--json"]
    found = json.loads(run("data", CASES / f"{case}.jsonl", *arguments))
    tokenizer, cut = transformers.AutoTokenizer.from_pretrained(SMOL), 0
    for sample in found["samples"]:
        system, *turns = sample["messages"]
        while len(tokenizer.apply_chat_template([system, *turns], **CUE)["input_ids"]) > 45:
            turns = turns[2:]
        cut += len(turns) + 1 < len(sample["messages"])
        assert sample["prompt"] == tokenizer.apply_chat_template(
            [system, *turns], tokenize=False, **CUE
        )
        assert "Never promise a refund." in sample["prompt"]
        assert sample["trained"] == sample["reference"] + "<|im_end|>"
    assert found["train"]["contexts"]["cut"] == cut / found["train"]["pairs"]
    assert bool(cut) == (case == "long_chat")


def test_a_run_resumes_on_another_day_to_the_same_weights(tmp_path, monkeypatch):
    model = save_chat_model(tmp_path / "base", "{{ strftime_now('%d %b') }}" + CHATML)

    def train(out, steps, zone):
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            raydialog.train(
                QUICK, {"policy.model": model, "train.max_steps": steps}, tmp_path / out
            )
        time.tzset()
        return (tmp_path / out / "seed=0/last/model.safetensors").read_bytes()

    today, tomorrow = "AAA+12", "BBB-14"
    train("resumed", 2, today)
    assert train("resumed", 4, tomorrow) == train("whole", 4, today) != train("later", 4, tomorrow)


ADAPTERS = {
    "lora": peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj"], init_lora_weights=False),
    "dora": peft.LoraConfig(r=2, use_dora=True, use_rslora=True, modules_to_save=["lm_head"]),
    "ia3": peft.IA3Config(init_ia3_weights=False),
}


@pytest.mark.parametrize(
    ("kind", "key", "scheme"),
    [
        ("lora", "policy.model", ""),
        ("lora", "train.start_from", "file://"),
        ("dora", "policy.model", ""),
        ("ia3", "train.start_from", ""),
    ],
)
def test_an_adapter_from_plain_peft_trains_on_as_it_is(tmp_path, kind, key, scheme):
    base = save_chat_model(tmp_path / "base")
    theirs = peft.get_peft_model(plain_model(base), copy.deepcopy(ADAPTERS[kind])).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    name = f"{scheme}{tmp_path}/adapter"
    others = {"policy.lora": 8} if key == "policy.model" else {}
    results = raydialog.train(QUICK, {key: name, **others}, tmp_path / "out").results

    loaded = raydialog.load(name)
    batch = loaded.corpus(str(CASES / "chats.jsonl")).valid.batch([0])
    expected = plain_log_probs(theirs, *batch.contexts, *batch.references)
    found = loaded.policy.log_probs(loaded.policy.encode(batch.contexts), batch.references)
    assert torch.allclose(found, expected, atol=1e-4)
    assert results.nll.iloc[-1] < results.nll.iloc[0]
    last = tmp_path / "out/seed=0/last"
    before, after = (peft.PeftConfig.from_pretrained(each) for each in (tmp_path / "adapter", last))
    assert after == before
    found = raydialog.evaluate(last, {"train.evaluate_pairs": 3})
    assert found["nll"] == pytest.approx(results.nll.iloc[-1], rel=1e-5)


def test_new_adapters_have_the_alpha_and_targets_given_and_remember_a_remote_base(tmp_path):
    base = "file://" + save_chat_model(tmp_path / "base")
    given = [f"policy.model={base}", "policy.lora=2", "policy.lora_alpha=4"]
    outcome = raydialog.train(
        QUICK, [*given, "policy.lora_targets=q_proj,v_proj"], tmp_path / "out"
    )
    saved = peft.PeftConfig.from_pretrained(outcome.best_model)
    assert (saved.lora_alpha, saved.target_modules) == (4, {"q_proj", "v_proj"})
    assert raydialog.load(outcome.best_model).card.policy.base == base
    with pytest.raises(raydialog.InputError, match="has no layer named query"):
        raydialog.train(QUICK, [*given, "policy.lora_targets=q_proj,query"], tmp_path / "other")
