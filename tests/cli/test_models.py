"""Using a trained model: generate, chat, evaluate, and the same from Python."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import raydialog
from raydialog.cli.main import app
from raydialog.cli.models import _shown
from tests.tiny import tiny_values


def run(*arguments, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == 0
    return result.stdout


@pytest.fixture(scope="module")
def outcome(dialogues, tmp_path_factory):
    values = tiny_values(dialogues, actors__samplers=0, train__epochs=8, train__learning_rate=0.03)
    config = tmp_path_factory.mktemp("config") / "tiny.yaml"
    config.write_text(json.dumps(values))
    return raydialog.train(config, out=tmp_path_factory.mktemp("out"))


@pytest.fixture(scope="module")
def model(outcome, tmp_path_factory):
    return shutil.copytree(outcome.best_model, tmp_path_factory.mktemp("moved") / "model")


@pytest.fixture(scope="module")
def responses(outcome):
    return f"{outcome.best_model}/../responses.jsonl"


def test_a_moved_model_scores_what_its_row_says(outcome, model):
    best = outcome.results.query("best").iloc[0]
    found = json.loads(run("evaluate", model, "--json"))
    assert found == pytest.approx({name: best[name] for name in found})
    assert found["nll"] != json.loads(run("evaluate", model, "--split", "test", "--json"))["nll"]


def test_generated_files_evaluate_as_the_model_does(model, responses, dialogues, tmp_path):
    (file := tmp_path / "generated.jsonl").write_text(run("generate", model, responses))
    of_file = json.loads(run("evaluate", file, "--json", "--data", dialogues))
    of_model = json.loads(run("evaluate", model, "--json"))
    assert of_file == {name: of_model[name] for name in of_file}
    assert json.loads(run("evaluate", file, "--json"))["unseen_bigrams"] is None


def test_generate_lists_the_best_beams(model, responses):
    first = json.loads(
        run("generate", model, responses, "--beams", 4, "--n-best", 3).split("\n")[0]
    )
    assert len(set(first["responses"])) == 3
    assert first["response"] == first["responses"][0]


def test_sampling_follows_its_seed(model, responses):
    texts = [run("generate", model, responses, "--temperature", 1, "--seed", s) for s in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2]


def test_chat_remembers_the_conversation_until_reset(model):
    loaded = raydialog.load(model)
    first = loaded.reply("w1 w2")
    expected = [first, loaded.reply(["w1 w2", first, "w3"]), loaded.reply("w3")]
    assert run("chat", model, input="w1 w2\nw3\n\n/reset\nw3\n").splitlines() == expected


def test_a_reply_keeps_its_lines_only_in_a_terminal_and_never_controls_it(monkeypatch):
    reply = "if a:\r\n\tb\x1b[2J"
    assert _shown(reply) == "if a: b\\x1b[2J"
    keyboard, terminal = os.openpty()
    with os.fdopen(keyboard), os.fdopen(terminal) as typed:
        monkeypatch.setattr(sys, "stdin", typed)
        assert _shown(reply) == "bot> if a:\n         b\\x1b[2J"


@pytest.mark.parametrize(
    "context", ["", [], "<eos> 未知", ["w1"] * 5000, [{"role": "user", "content": "w1"}]]
)
def test_any_context_gets_a_reply(model, context):
    assert set(raydialog.load(model).reply(context).split()) <= {f"w{n}" for n in range(12)}


def test_using_a_model_never_imports_ray(model):
    script = "import raydialog, sys; raydialog.load(sys.argv[1]).reply('w1')"
    script += "; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, model], text=True) == "False\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "cut short", "model.safetensors is missing or damaged"),
        ("vocabulary.json", "{", "vocabulary.json is missing or damaged"),
        ("raydialog.json", "[]", "raydialog.json is damaged"),
        ("raydialog.json", '{"format": 99}', "has format 99: upgrade"),
    ],
)
def test_a_damaged_model_is_named(model, tmp_path, name, content, message):
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / name).write_text(content)
    with pytest.raises(raydialog.InputError, match=message):
        raydialog.load(copy)


def test_a_sweeps_folder_points_to_its_models(outcome):
    with pytest.raises(raydialog.InputError, match="TRIAL/model"):
        raydialog.load(outcome.out)
