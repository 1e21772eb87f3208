import json
import logging

import pytest

from raydialog.data.words import join_words, words
from raydialog.errors import InputError
from raydialog.evaluation.files import evaluate_file
from raydialog.evaluation.metrics import text_metrics

REFERENCES = ["Isn't the Marmot Inn $80.50, or so?", "It's full, sorry."]
RESPONSES = [words("the marmot inn isn't full."), words("sorry, it's $80.50!")]


def write(path, references, responses):
    pairs = zip(references, responses, strict=True)
    rows = [{"context": "Hi", "reference": ref, "response": response} for ref, response in pairs]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("name", ["mle", "semantic", "bert-init"])
def test_the_published_replies_get_their_known_metrics(real_data, name):
    folder = real_data / "published-samples"
    expected = json.loads((folder / "expected.json").read_text())[name]
    metrics = evaluate_file(folder / f"{name}.jsonl")
    for metric in expected.keys() - {"rows"}:
        assert round(metrics[metric], 4 if "bleu" in metric else 6) == expected[metric]


@pytest.mark.parametrize("show_reference", [str, str.lower, lambda text: " ".join(words(text))])
@pytest.mark.parametrize("show_response", [join_words, " ".join])
def test_a_file_gets_the_numbers_that_training_logs(tmp_path, show_reference, show_response):
    rows = map(show_reference, REFERENCES), map(show_response, RESPONSES)
    logged = text_metrics(RESPONSES, list(map(words, REFERENCES)), set())
    assert evaluate_file(write(tmp_path / "a.jsonl", *rows), set()) == logged


def test_another_tokeniser_s_words_are_kept_whole_and_that_is_said(tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", ["rated 8/10 ."], ["<unk> has 9/10 ."])
    with caplog.at_level(logging.INFO):
        assert evaluate_file(path)["length"] == 4
    assert "split at spaces" in caplog.text
    assert evaluate_file(path, tokenised=False)["length"] == len(words("<unk> has 9/10 .")) > 4


def test_an_empty_response_is_scored_and_an_empty_file_refused(tmp_path):
    assert evaluate_file(write(tmp_path / "a.jsonl", ["Yes.", "No."], ["", "No."]))["length"] == 1
    with pytest.raises(InputError, match=r"b\.jsonl has no rows"):
        evaluate_file(write(tmp_path / "b.jsonl", [], []))
