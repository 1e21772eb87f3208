"""Fitting tiny models with random weights to synthetic feedback, through the command."""

import json
import random

import pytest
import torch
import transformers
from filelock import FileLock
from typer.testing import CliRunner

from raydialog.cli.main import app
from raydialog.errors import InputError
from raydialog.rewards.finetuning import training
from tests.tiny_pretrained import chat_tokenizer, save_tiny

WORDS = [f"w{number}" for number in range(12)]
QUICK = ["--epochs", 1, "--no-harden"]


def run(*arguments):
    result = CliRunner().invoke(app, ["reward-model", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def feedback(path, kind, flipped=()):
    """A reply is good if it ends in w1, and bad if in w2. Its length says nothing."""
    chance, rows = random.Random(0), []
    for number in range(80):
        prompt = " ".join(WORDS[int(digit)] for digit in f"{number:02}")
        good, bad = (" ".join([*chance.choices(WORDS[3:], k=2), end]) for end in ("w1", "w2"))
        if prompt in flipped:
            good, bad = bad, good
        if kind == "preferences":
            rows.append({"prompt": prompt, "chosen": good, "rejected": bad})
        else:
            rows += [
                {"prompt": prompt, "response": r, "score": s} for r, s in [(good, 9), (bad, 2)]
            ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)})
    tokenizer.save_pretrained(folder / "encoder")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(pieces), num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder / "encoder")
    save_tiny(folder / "chat", "llama", chat_tokenizer(), initializer_range=0.1)
    return folder


@pytest.fixture
def fit(models, tmp_path):
    def fit(*options, out="out", model="encoder", kind="ratings", flipped=()):
        file = feedback(tmp_path / "rows.jsonl", kind, flipped)
        return run("fit", file, "--out", tmp_path / out, "--model", models / model, *options)

    return fit


@pytest.mark.parametrize(("model", "kind"), [("encoder", "ratings"), ("chat", "preferences")])
def test_a_fit_learns_and_its_folder_scores_the_same_in_transformers(fit, tmp_path, model, kind):
    options = "--epochs", 4, "--batch-size", 4, "--learning-rate", 0.005
    ours, length = json.loads(fit(*options, "--json", model=model, kind=kind))["files"]
    assert ours["value"] > 0.9 and ours["rows"] == (32 if kind == "ratings" else 16)
    assert length["value"] == (None if kind == "ratings" else 0.5)
    shown = fit(*options, model=model, kind=kind)
    assert all(word in shown for word in [kind, "± (95%)", "length", "synthetic"])

    out, rows = tmp_path / "out", tmp_path / "rows.jsonl"
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    row = json.loads(rows.read_text().splitlines()[0])

    def theirs(key):
        if model == "encoder":
            assert tokenizer.chat_template is None  # One couldn't give the reply's token type.
            return network(**tokenizer(row["prompt"], row[key], return_tensors="pt")).logits.item()
        turns = ("user", row["prompt"]), ("assistant", row[key])
        messages = [{"role": role, "content": text} for role, text in turns]
        return network(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item()

    expected = theirs("response") if kind == "ratings" else theirs("chosen") - theirs("rejected")
    assert float(run("score", out, rows).split()[0]) == pytest.approx(expected, abs=1e-4)
    assert expected > 0


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_a_stopped_fit_goes_on_to_the_same_weights(fit, tmp_path, monkeypatch):
    options, steps, accumulate = ("--epochs", 2, "--batch-size", 16), [], training.accumulate
    fit(*options, out="whole")

    def failing_once(*arguments):
        steps.append(len(steps))
        if len(steps) == 6:
            raise MemoryError
        return accumulate(*arguments)

    monkeypatch.setattr(training, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(training, "accumulate", failing_once)
    with pytest.raises(MemoryError):
        fit(*options)
    fit(*options)
    assert len(steps) == 8 + 1
    assert weights(tmp_path / "out") == weights(tmp_path / "whole")
    assert not (tmp_path / "out/checkpoint.safetensors").exists()


def test_the_held_out_fifth_has_no_say_in_the_weights(fit, tmp_path, monkeypatch):
    seen, train = set(), training.train

    def watching(model, tokenize, rows, *rest):
        seen.update(row.replies[0].turns[0].content for row in rows)
        train(model, tokenize, rows, *rest)

    monkeypatch.setattr("raydialog.rewards.finetuning.fitting.train", watching)
    honest = json.loads(fit("--json"))["files"][0]["value"]
    hidden = {f"w{number // 10} w{number % 10}" for number in range(80)} - seen
    assert len(hidden) == 16
    flipped = json.loads(fit("--json", out="flipped", flipped=hidden))["files"][0]["value"]
    assert weights(tmp_path / "out") == weights(tmp_path / "flipped")
    assert flipped == pytest.approx(-honest, abs=1e-4)


def test_nothing_in_the_folder_is_overwritten(fit, tmp_path):
    fit(*QUICK)
    before = weights(tmp_path / "out")
    with pytest.raises(InputError, match="holds a fit with seed=0: give another --out"):
        fit(*QUICK, "--seed", 1)
    with pytest.raises(InputError, match="holds a fit with other rows"):
        fit(*QUICK, kind="preferences")
    (tmp_path / "out/fit.json").unlink()
    with pytest.raises(InputError, match="is not empty, and holds no fit"):
        fit(*QUICK)
    assert weights(tmp_path / "out") == before


def test_two_fits_never_share_a_folder(fit, tmp_path):
    with (
        FileLock(tmp_path / "out/.lock"),
        pytest.raises(InputError, match="another fit is running"),
    ):
        fit(*QUICK)


def test_a_model_that_cannot_be_loaded_leaves_no_folder(fit, tmp_path):
    with pytest.raises(InputError, match="can't load this Hugging Face model"):
        fit(model=".")
    assert not (tmp_path / "out").exists()


def test_only_the_upper_half_of_the_layers_is_trained(fit, models, tmp_path):
    fit(*QUICK, model="chat")
    before, after = map(transformers.AutoModel.from_pretrained, (models / "chat", tmp_path / "out"))
    layers = zip(before.layers, after.layers, strict=True)
    same = [torch.equal(old.mlp.up_proj.weight, new.mlp.up_proj.weight) for old, new in layers]
    assert same == [True, False]


def test_a_finished_fit_without_a_whole_model_is_refused(fit, tmp_path):
    output = fit(*QUICK, model="chat")
    for name in ("model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja"):
        content = (file := tmp_path / "out" / name).read_bytes()
        file.write_bytes(b"" if name.endswith(".jinja") else content[:-20])
        for _ in ("truncated", "missing"):
            with pytest.raises(InputError, match=f"{name} is missing or damaged: restore it"):
                fit(*QUICK, model="chat")
            file.unlink(missing_ok=True)
        file.write_bytes(content)
    assert fit(*QUICK, model="chat") == output

    record = json.loads((file := tmp_path / "out/fit.json").read_text())
    del record["files"]
    file.write_text(json.dumps(record | {"format": 1}))
    assert fit(*QUICK, model="chat") == output
    (tmp_path / "out/model.safetensors").unlink()
    with pytest.raises(InputError, match=r"model\.safetensors is missing or damaged"):
        fit(*QUICK, model="chat")
