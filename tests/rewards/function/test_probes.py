"""Whether a sweep resumes after its reward's code, or a file that the reward reads, has changed."""

import re

import pytest

import raydialog
from raydialog import InputError, fingerprints
from raydialog.config.rewards import FunctionSettings, SumSettings
from raydialog.rewards import failures
from raydialog.rewards.build import build_reward
from raydialog.storage import Location
from tests.test_api import ROWS, SMALL

TOP = "import pathlib, random, sys\nhere = pathlib.Path(__file__).parent\n"
READS = "float((here / 'scale.txt').read_text())"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(failures, "PAUSES", (0, 0))


def write(folder, score, name="own.py"):
    (folder / name).write_text(
        f"{TOP}def f(completions, **_):\n    texts = [str(c) for c in completions]\n"
        f"    return [{score} for text in texts]\n"
    )
    return f"{folder / name}:f"


@pytest.fixture
def fingerprint(corpus, tmp_path):
    def of(*scores, out=True):
        functions = (write(tmp_path, score, f"own{n}.py") for n, score in enumerate(scores))
        parts = {f"p{n}": FunctionSettings(function=each) for n, each in enumerate(functions)}
        folder = Location.of(tmp_path / "out") if out else None
        return build_reward(SumSettings(parts=parts), corpus, out=folder).fingerprint

    return of


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (["len(text)"], ["( len( text )  # A comment.\n)"], "resumes"),
        (["len(text)"], ["len(text) + 0"], "needs acceptance"),
        (["len(text)"], ["len(text) + 9 * ('volcano' in text)"], "needs acceptance"),
        (["len(text)"], ["len(text) * 1.000001"], "needs acceptance"),  # Within rounding.
        (["len(text)"], ["len(text) * 1.01"], "refused"),
        (["len(text)"], ["len(text) if 'monday' in text else None"], "refused"),
        (["hash(text) % 7"], ["hash(text) % 7"], "resumes"),
        # It failed on the probes of common words, and was repaired.
        (["1 / (len(text) < 150)"], ["1.0"], "needs acceptance"),
        (["random.random()"], ["random.random()"], "resumes"),
        (["random.random()"], ["random.random() * 100"], "needs acceptance"),
        (["'never' in text"], ["'never' in text"], "resumes"),
        (["'never' in text"], ["100 * ('never' in text)"], "needs acceptance"),
        (["random.random()", "len(text)"], ["random.random()", "len(text) * 2"], "refused"),
        (["random.random()", "1"], ["random.random() * 2", "1"], "needs acceptance"),
    ],
)
def test_a_function_is_identified_by_its_syntax_and_scores(fingerprint, before, after, expected):
    stored, new = fingerprint(*before), fingerprint(*after)
    assert fingerprints.matches(stored, new) == (expected == "resumes")
    token = fingerprints.get_edit_token(stored)
    assert fingerprints.matches(stored, new, token) == (expected != "refused")
    if expected == "needs acceptance":
        assert "own0.py was edited in reward p0" in fingerprints.how_changed(stored, new)
        assert fingerprints.how_changed(stored, new).endswith(f" train.accept_edit={token})")


def test_an_edit_token_is_valid_once(fingerprint):
    original, repaired, edited = (fingerprint(f"len(text) + 0 * {n}") for n in range(3))
    token = fingerprints.get_edit_token(original)
    assert fingerprints.matches(original, repaired, token)
    stored = fingerprints.carry_over(original, repaired)
    assert fingerprints.matches(stored, repaired) and fingerprints.matches(stored, repaired, token)
    assert not fingerprints.matches(stored, edited, token)
    tokens = fingerprints.how_changed(stored, edited, token).rpartition("=")[2].rstrip(")")
    assert all(fingerprints.matches(old, edited, tokens) for old in (original, stored))


def test_a_sweep_that_stored_no_scores_is_known_by_its_code(fingerprint):
    stored = fingerprint("len(text)", out=False)
    assert len(stored) == 16 and fingerprints.matches(stored, fingerprint("len(text)"))
    assert not fingerprints.matches(stored, fingerprint("len(text) + 0"))


def test_a_module_that_no_import_statement_leads_to_is_noticed(fingerprint, tmp_path):
    (tmp_path / "lib").mkdir()
    found = []
    for scale in (1, 100):
        (tmp_path / "lib/far.py").write_text(f"SCALE = {scale}")
        found.append(fingerprint("sys.path.append(str(here / 'lib')) or __import__('far').SCALE"))
    assert not fingerprints.matches(*found)
    assert fingerprints.how_changed(*found).endswith("stored probes, such as 100 for 1)")
    assert not fingerprints.matches(found[0][:-1], found[0])


def test_a_repaired_reward_resumes_to_the_same_weights_and_a_changed_file_does_not(tmp_path):
    def train(out, score, steps=4, token=None):
        overrides = {"reward.function": write(tmp_path, score), "train.max_steps": steps}
        overrides |= {"train.accept_edit": token} if token else {}
        raydialog.train(SMALL, overrides, tmp_path / out, data=ROWS)
        return (tmp_path / out / "seed=0/last/model.safetensors").read_bytes()

    def get_token(score):
        with pytest.raises(InputError, match=r"reward has changed.*own.py was edited") as refusal:
            train("out", score)
        return re.search(r"train.accept_edit=(\w+)", str(refusal.value))[1]

    (tmp_path / "scale.txt").write_text("1")
    score = f"{READS} * text.count('w1')"
    train("out", score, 2)
    # It works on the probes, and fails permanently at a training step's larger batch.
    flag = "(here / 'broken')"
    breaks = f"{score} / (not (len(texts) > 32 and {flag}.touch() or {flag}.exists()))"
    with pytest.raises(InputError, match=r"seed=0 failed: reward .* raised ZeroDivisionError"):
        train("out", breaks, token=get_token(breaks))
    assert train("out", score, token=get_token(score)) == train("undisturbed", score)
    (tmp_path / "scale.txt").write_text("100")
    with pytest.raises(InputError, match=r"whose reward has changed.*stored probes"):
        train("out", score, 6)
