"""What `generate` takes as the context and the reference of a row."""

import json

import pytest
from typer.testing import CliRunner

import raydialog
from raydialog.cli.main import app
from tests.tiny import tiny_values


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.fixture(scope="module")
def model(dialogues, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "tiny.yaml"
    config.write_text(json.dumps(tiny_values(dialogues, actors__samplers=0, train__epochs=1)))
    return raydialog.train(config, out=tmp_path_factory.mktemp("out")).best_model


@pytest.fixture
def generate(model, tmp_path):
    def rows_for(rows, *options):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        output = run("generate", model, tmp_path / "rows.jsonl", *options)
        return [json.loads(line) for line in output.splitlines()]

    return rows_for


def messages(*roles):
    return [{"role": role, "content": f"w{n}"} for n, role in enumerate(roles)]


@pytest.mark.parametrize(
    ("row", "context", "reference"),
    [
        ({"messages": messages("system", "user", "assistant")}, ["w0", "w1"], "w2"),
        ({"messages": messages("user", "assistant"), "prompt": "w0"}, ["w0"], "w1"),
        ({"messages": messages("user", "assistant", "user")}, ["w0", "w1", "w2"], None),
        ({"messages": messages("system", "user"), "response": "w9"}, ["w0", "w1"], "w9"),
        ({"turns": messages("user", "system")}, ["w0"], "w1"),
        ({"conversation": ["w0", "w1", "w2", "w3"]}, ["w0", "w1", "w2"], "w3"),
        ({"turns": ["w0", "w1"], "reference": "w9"}, ["w0", "w1"], "w9"),
        ({"context": ["w0", "w1"]}, ["w0", "w1"], None),
        ({"context": "w0", "response": "w1"}, ["w0"], "w1"),
        ({"prompt": "w0", "completion": "w1"}, ["w0"], "w1"),
        ({"context": "w0", "response": "w1", "reference": "w2"}, ["w0"], "w2"),
    ],
)
def test_the_reply_in_a_row_is_its_reference(generate, row, context, reference):
    [found] = generate([row])
    assert (found["context"], found.get("reference")) == (context, reference)


def test_the_output_for_a_training_file_can_be_evaluated(model, dialogues, tmp_path):
    (tmp_path / "out.jsonl").write_text(run("generate", model, dialogues))
    assert json.loads(run("evaluate", tmp_path / "out.jsonl", "--json"))


def test_a_models_earlier_response_does_not_silently_become_a_reference(generate, caplog):
    with_beams = generate([{"context": "w0"}], "--beams", 2, "--n-best", 2)
    assert "reference" not in generate(with_beams)[0]
    mixed = generate([{"turns": ["w0", "w1"]}, {"turns": ["w0"]}])
    assert [row.get("reference") for row in generate(mixed)] == ["w1", None]
    assert "as its reference" not in caplog.text
    # This one looks just like a training file.
    generate(generate([{"context": "w0"}]))
    assert "taking each row's response as its reference" in caplog.text
