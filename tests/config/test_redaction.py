"""What trackers and model cards are told of the settings."""

import pytest

from raydialog.config.redaction import OMITTED, redact_settings, redact_text, redact_trial_name


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("data.path", "/home/me/client a/chats.jsonl", "chats.jsonl"),
        ("data.path", "client/chats.jsonl", "chats.jsonl"),
        ("data.path", "hf:org/chats", "hf:org/chats"),
        ("train.start_from", "s3://bucket/run/model/?endpoint_override=host/x", "model"),
        ("policy.model", "org/public-model", "org/public-model"),
        ("policy.model", "models/local", "local"),
        ("reward.parts.a.function", "~/work/mine.py:polite", "mine.py:polite"),
        ("partner.held_out.b.url", "http://localhost:8000/v1", OMITTED),
        ("reward.rubric", "Polite", OMITTED),
        ("partner.instructions", "You are {name}.", OMITTED),
        ("policy.template.persona", "An internal prompt", OMITTED),
        ("rllib.options.output", "/home/me/episodes", "episodes"),
        ("train.select", "reward/polite", "reward/polite"),
        ("loss.alpha", 0.5, 0.5),
    ],
)
def test_paths_urls_and_text_are_redacted(tmp_path, monkeypatch, key, value, expected):
    (tmp_path / "models/local").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert redact_settings({key: value}, include_text=False) == {key: expected}


def test_include_text_keeps_a_rubric_but_no_url():
    settings = {"reward.rubric": "Be polite.", "reward.url": "https://host/v1"}
    assert redact_settings(settings, include_text=True) == settings | {"reward.url": OMITTED}


def test_trial_names_lose_their_paths_and_stay_unique():
    assert (
        redact_trial_name("alpha=1,seed=0", {"seed": 0, "loss.alpha": 1}, False) == "alpha=1,seed=0"
    )
    names = {
        redact_trial_name(f"path=_home_{user}_a.csv", {"data.path": f"/home/{user}/a.csv"}, False)
        for user in ("me", "you")
    }
    assert len(names) == 2 and all(name.startswith("path=a.csv-") for name in names)


def test_sentences_lose_paths_and_urls_only():
    text = "reward/polite of path = /home/me/a.csv (at https://host:1/v1) is in seed=0/last."
    assert redact_text(text) == f"reward/polite of path = a.csv (at {OMITTED}) is in seed=0/last."
