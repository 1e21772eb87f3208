"""An exported folder, opened by plain transformers, against the model that it came from."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from huggingface_hub import ModelCard

import raydialog
from raydialog import InputError
from raydialog.analysis.summary import as_plain_data
from raydialog.analysis.verdict import analyse
from raydialog.export.folder import export
from tests.tiny_pretrained import chat_tokenizer, plain_model, save_tiny

RELEASED = Path(__file__).parents[1] / "released/1"
ROWS = [{"prompt": f"w{n % 12} w{n // 12}"} for n in range(40)]
CHATS = [
    [{"role": "user", "content": "w1 w2"}],
    [
        {"role": "system", "content": "w3"},
        {"role": "user", "content": "w4"},
        {"role": "assistant", "content": "w5"},
        {"role": "user", "content": "w6"},
    ],
]


def train(base, out, **changes):
    given = {"policy.model": base, "actors.samplers": 0, "data.max_response": 6}
    given |= {"train.max_steps": 2, "train.batch_size": 2, "train.evaluate_pairs": 2}
    given |= {"train.learning_rate": 0.03, "train.precision": "float32"}
    given |= {key.replace("__", "."): value for key, value in changes.items()}
    return raydialog.train(
        given, out=out, data=ROWS, rewards=lambda completions: map(len, completions)
    )


def plain_replies(folder):
    model, tokenizer = plain_model(folder), transformers.AutoTokenizer.from_pretrained(folder)
    replies = []
    for chat in CHATS:
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        start = 0 if model.config.is_encoder_decoder else prompt["input_ids"].shape[1]
        written = model.generate(**prompt)[0, start:]
        replies.append(tokenizer.decode(written, skip_special_tokens=True).strip())
    return replies


def our_replies(folder):
    return [raydialog.load(folder).reply(chat) for chat in CHATS]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    base = save_tiny(folder / "base", "llama", chat_tokenizer())
    return folder / "out/seed=0", train(base, folder / "out", policy__lora=2)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("gpt2", {"policy__lora": 2}),
        ("t5", {"policy__lora": 2}),
    ],
)
def test_it_replies_as_the_trained_model_did_without_its_base(tmp_path, kind, changes):
    base = save_tiny(tmp_path / "base", kind, chat_tokenizer() if kind == "llama" else None)
    train(base, tmp_path / "out", **changes)
    last = tmp_path / "out/seed=0/last"
    expected, folder = our_replies(last), export(last, str(tmp_path / "plain"))
    tokens = {"input_ids": torch.tensor([[5, 6, 7]]), "labels": torch.tensor([[5, 6, 7]])}
    before, after = (plain_model(each, base)(**tokens).logits for each in (base, last))
    shutil.rmtree(base)
    assert plain_replies(folder) == expected
    assert torch.allclose(plain_model(folder)(**tokens).logits, after, atol=1e-4)
    assert not torch.allclose(before, after, atol=1e-2)


@pytest.mark.parametrize("name", ["lora", "whole", "out/seed=0/model"])
def test_a_released_model_is_exported(tmp_path, monkeypatch, name):
    monkeypatch.chdir(RELEASED)
    folder = export(f"pretrained/{name}", str(tmp_path))
    # Its limit on a prompt is too short for the second chat.
    assert plain_replies(folder)[0] == our_replies(f"pretrained/{name}")[0]
    assert ("There is none" in (folder / "README.md").read_text()) == ("out" not in name)


def test_the_folder_is_plain_and_its_card_has_the_verdict_and_settings(trained, tmp_path):
    folder = export(trained[1].best_model, str(tmp_path), "bfloat16")
    assert sorted(file.name for file in folder.iterdir()) == [
        *("README.md", "chat_template.jinja", "config.json", "generation_config.json"),
        *("model.safetensors", "tokenizer.json", "tokenizer_config.json"),
    ]
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1  # A server can read all.
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    ends = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    assert chat_tokenizer().convert_ids_to_tokens(ends) == ["<|im_end|>", "<end>"]

    card = ModelCard.load(folder / "README.md")
    assert card.data.library_name == "transformers" and card.data.base_model is None
    verdict, settings = card.text.partition("## Verdict")[2].split("## Settings")
    place, headline, *_ = verdict.strip().split("\n\n")
    assert "of the trial seed=0." in place and "not about this model" not in place
    assert headline in " ".join(trained[1].summary.split())
    assert yaml.safe_load(settings)["train"]["learning_rate"] == 0.03


def test_the_card_has_the_status_and_warnings_of_the_report(trained, tmp_path):
    sweep = shutil.copytree(trained[0].parent, tmp_path / "out")
    manifest = json.loads((sweep / "sweep.json").read_text())
    manifest["looks"].append("another look")  # Which gets a warning.
    (sweep / "sweep.json").write_text(json.dumps(manifest))
    card = (export(sweep / "seed=0/model", str(tmp_path / "plain")) / "README.md").read_text()
    report = as_plain_data(analyse([sweep]))
    assert f"Status: `{report['status']}`" in card
    expected_kinds = [warning["kind"] for warning in report["warnings"]]
    assert re.findall(r"^- `(\w+)`: ", card, re.MULTILINE) == expected_kinds != []


def test_no_exported_file_has_a_local_path_or_an_endpoint_url(trained, tmp_path):
    sweep = shutil.copytree(trained[0].parent, tmp_path / "out")
    # As if the sweep had searched a path, and had a judge among its checks.
    manifest = json.loads((sweep / "sweep.json").read_text())
    manifest["trials"][0]["values"]["data.path"] = "/home/private user/chats.jsonl"
    (sweep / "sweep.json").write_text(json.dumps(manifest))
    stored = json.loads((sweep / "trials.json").read_text())
    judge = {"kind": "judge", "url": "https://private.example/v1", "model": "j", "rubric": "Polite"}
    stored["trials"]["seed=0"]["checks"] = {"polite": judge}
    stored["trials"]["seed=0"]["data"]["path"] = "/home/private user/chats.jsonl"
    (sweep / "trials.json").write_text(json.dumps(stored))
    output_directory = export(sweep / "seed=0/last", str(tmp_path / "plain"))
    for file in output_directory.iterdir():
        content = file.read_bytes()
        assert b"private" not in content and bytes(tmp_path.parent) not in content, file.name
    settings = yaml.safe_load((output_directory / "README.md").read_text().split("## Settings")[1])
    assert (settings["data"]["path"], settings["policy"]["model"]) == ("chats.jsonl", "base")
    assert settings["checks"]["polite"]["rubric"] == "Polite"


def test_a_model_that_was_not_judged_takes_no_credit(tmp_path):
    base = save_tiny(tmp_path / "<b>", "gpt2")
    train(base, tmp_path / "out", train__select="kl", loss__kl=0.1, train__evaluate_every=1)
    card = (export(tmp_path / "out/seed=0/last", str(tmp_path / "plain")) / "README.md").read_text()
    assert "from step 2 of" in card and "the verdict below is not about this model" in card
    assert "This is \\<b>, trained" in card


def test_a_model_from_another_sweep_gets_no_verdict_from_the_one_that_it_was_put_in(
    trained, tmp_path
):
    shutil.copytree(trained[0].parent, tmp_path / "out")
    shutil.rmtree(last := tmp_path / "out/seed=0/last")
    shutil.copytree(RELEASED / "pretrained/whole", last)
    assert "There is none" in (export(last, str(tmp_path / "plain")) / "README.md").read_text()


def test_what_cannot_be_done_is_refused_and_nothing_is_written(trained, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    for model, out, message in [
        (RELEASED / "out/seed=0/model", tmp_path / "new", "is an lstm model, which transformers"),
        (trained[0].parent, tmp_path / "new", "a sweep's models are in its TRIAL/model folders"),
        (trained[0] / "last", tmp_path, "is not an empty folder"),
        (trained[0] / "last", tmp_path / "mine.txt", "is not an empty folder"),
        (trained[0] / "last", tmp_path / "mine.txt/new", "can't write to .*: Not a directory"),
        (trained[0] / "last", f"file://{tmp_path}/new", "export to a folder on this machine"),
    ]:
        with pytest.raises(InputError, match=message):
            export(model, str(out))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
