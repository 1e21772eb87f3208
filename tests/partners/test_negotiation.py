"""Deal or No Deal, on invented games in the corpus's layout."""

import random

import numpy as np
import pytest
from typer.testing import CliRunner

import raydialog
from raydialog.cli.main import app
from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare
from raydialog.partners.negotiation.by_hand import new_scenario
from raydialog.partners.negotiation.partner import load_head, outcome
from raydialog.partners.negotiation.selection_head import logged_outcomes

SCENARIO = {"counts": [1, 2, 3], "values": [4, 0, 2], "partner_values": [1, 3, 1]}
PLURALS = ("books", "hats", "balls")


def rows(rng):
    """Both sides' views of a game in which one asks for all of an item, and the other agrees."""
    scenario, item = new_scenario(rng), rng.randrange(3)
    counts = scenario["counts"]
    asked = [count * (place == item) for place, count in enumerate(counts)]
    shares = [asked, np.subtract(counts, asked).tolist()]
    goals = [
        " ".join(f"{count} {value}" for count, value in zip(counts, scenario[key], strict=True))
        for key in ("values", "partner_values")
    ]
    for side, (one, other) in enumerate([("YOU", "THEM"), ("THEM", "YOU")]):
        talk = f"{one}: i want the {PLURALS[item]} <eos> {other}: deal <eos> {one}: <selection>"
        taken = " ".join(f"item{n % 3}={x}" for n, x in enumerate(shares[side] + shares[1 - side]))
        yield (
            f"<input> {goals[side]} </input> <dialogue> {talk} </dialogue> <output> {taken} "
            f"</output> <partner_input> {goals[1 - side]} </partner_input>\n"
        )


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDIALOG_DATA", str(tmp_path))
    (tmp_path / "dealornodeal").mkdir()
    rng = random.Random(0)
    for name, games in {"train": 250, "val": 30, "test": 30}.items():
        lines = [row for _ in range(games) for row in rows(rng)]
        (tmp_path / f"dealornodeal/{name}.txt").write_text("".join(lines))
    return prepare(DataSettings(path="dealornodeal"))


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ((1, 0, 3), (0, 2, 0), (10, 1, 6, 1)),
        ((1, 1, 3), (0, 1, 0), (10, 1, 3, 0)),  # The hat is worth something only to the partner.
        ((1, 0, 3), (0, 2, 1), (0, 0, 0, 0)),
        ((1, 0, 3), None, (0, 0, 0, 0)),
    ],
)
def test_a_deal_is_scored_only_if_the_shares_fit(ours, theirs, expected):
    score, notes = outcome(SCENARIO, ours, theirs)
    assert (score, notes["agreed"], notes["partner_score"], notes["pareto"]) == expected


def test_the_policy_reads_its_own_values_and_never_the_partners(corpus):
    for example in corpus.train.examples(range(20)):
        words = example.messages[0].content.split()
        assert [int(word.rpartition("-")[2]) for word in words[1::2]] == example.columns["values"]
        assert not any(character.isdigit() for turn in example.context[1:] for character in turn)


@pytest.mark.slow
def test_one_command_goes_from_the_corpus_to_a_model_that_a_person_can_play(corpus, tmp_path):
    given = {"policy": {"width": 32, "embedding": 32}, "train.max_steps": 30}
    given |= {"train.learning_rate": 0.01, "partner.epochs": 12}
    given |= {f"partner.held_out.{name}.epochs": 12 for name in ("other_seed", "hred")}
    trained = raydialog.train("negotiation", given, tmp_path / "out")
    first, last = trained.results.iloc[0], trained.results.iloc[-1]
    assert first["note/agreed"] > 0.8 and last["sampled_reward"] > first["sampled_reward"]
    assert "held-out partner hred" in " ".join(trained.summary.split())

    views, counts, shares = logged_outcomes(corpus.valid)
    content = (tmp_path / "out/seed=0/model/selection_head.safetensors").read_bytes()
    assert (
        load_head(content, corpus.tokenizer.size).shares(corpus.tokenizer, views, counts) == shares
    )

    books = new_scenario(random.Random(0))["counts"][0]
    typed = f"i want the books\n/done\nmany\n{books} 0 0\n"
    played = CliRunner().invoke(app, ["chat", trained.best_model, "--seed", "0"], typed).stdout
    assert "bot> deal" in played and "You score" in played


def test_the_real_corpus_has_its_published_size(real_data):
    splits = prepare(DataSettings(path="dealornodeal")).splits
    assert [len(split.dialogues()) for split in splits] == [10_095, 1_087, 1_052]
