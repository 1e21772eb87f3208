import json
import pickle
import random
import shutil
from dataclasses import replace
from itertools import compress

import numpy as np
import pytest

from raydialog.config.rewards import SENTENCE_ENCODER, AdemSettings
from raydialog.errors import InputError
from raydialog.rewards.adem.fitting import fit
from raydialog.rewards.adem.folder import Fitted, Recipe
from raydialog.rewards.adem.ratings import Exchange, Rating, placed, read_ratings
from raydialog.rewards.adem.reward import AdemReward
from raydialog.rewards.build import build_reward
from tests.tiny import asked, run_trial, tiny_settings

TOPICS = ["hotel", "train", "ticket", "room", "trip", "beach", "city", "sea"]
EXAMPLE = asked([["where is the hotel ?"]], ["we have a hotel ."], ["the hotel is near ."])


@pytest.fixture(scope="module")
def ratings():
    """Synthetic: a response is rated 5 if it keeps to its context's topic, and otherwise 2."""
    chance, made = random.Random(0), []
    for number in range(150):
        topic, other = chance.sample(TOPICS, 2)
        for said, score in (topic, 5), (other, 2):
            response = f"the {said} is {chance.choice(['near', 'late', 'cheap'])} ."
            example = Exchange.of(
                [f"{number}", f"{topic} please ?"], f"we have a {topic}", response
            )
            made.append(Rating(example, score, "synthetic"))
    return made


@pytest.fixture(scope="module")
def defended(ratings, bert):
    return fit(ratings, Recipe(encoder=bert, members=2))


@pytest.fixture
def folder(defended, tmp_path):
    defended[0].save(tmp_path / "adem")
    return tmp_path / "adem"


def test_a_fit_learns_the_ratings_and_to_refuse_corruptions(defended):
    pearson = {row.predictor: row.value for row in defended[1].agreements}
    assert pearson["ADEM"] > 0.9 > pearson["cosine"]
    assert np.isnan(pearson["length"])  # every response has five words
    assert min(defended[1].wins.values()) >= 0.8


def test_the_held_out_fifth_has_no_say_in_the_fit(ratings, bert):
    hidden = set(compress(ratings, placed(ratings)[1] == 0))
    flipped = [replace(r, score=7 - r.score) if r in hidden else r for r in ratings]
    recipe = Recipe(encoder=bert).plain()
    (first, honest), (second, upside_down) = fit(ratings, recipe), fit(flipped, recipe)
    assert first.fingerprint == second.fingerprint
    assert honest.agreements[0].value == pytest.approx(-upside_down.agreements[0].value)
    assert honest.agreements[0].value > 0.5


def test_a_scorer_needs_no_folder_and_gives_the_same_bits_alone(folder, corpus, sentences):
    reward = build_reward(AdemSettings(path=str(folder)), corpus)
    restarted = pickle.loads(pickle.dumps(reward))
    shutil.rmtree(folder)
    examples = asked([[text] for text in sentences], sentences[::-1], ["", *sentences[:-1]])
    together = reward.score(*examples).total
    alone = [restarted.score([e], [r]).total[0] for e, r in zip(*examples, strict=True)]
    assert together.tolist() == alone
    assert together[0] == 1 == together.min()


def test_capitals_and_spacing_earn_nothing(folder):
    reward = AdemReward(folder)
    typed = reward(*asked([["Where is the hotel?"]], ["We have a hotel."], ["The hotel is near."]))
    assert typed.values.tolist() == reward(*EXAMPLE).values.tolist()


def test_disagreement_withdraws_trust_from_strange_replies(folder, corpus, ratings, sentences):
    def trusted(responses, **options):
        reward = build_reward(AdemSettings(path=str(folder), **options), corpus)
        examples = [rating.exchange for rating in ratings[:40]]
        contexts, references = [e.context for e in examples], [e.reference for e in examples]
        return reward.score(*asked(contexts, references, responses)).trusted.mean()

    assert trusted([rating.exchange.response for rating in ratings[:40]]) > 0.8 > trusted(sentences)
    assert trusted(sentences, max_disagreement=4) == 1


def test_the_fingerprint_follows_the_weights(folder):
    before, fitted = AdemReward(folder).fingerprint, Fitted.load(folder)
    changed = replace(fitted, arrays=fitted.arrays | {"0.output.bias": np.ones(1, np.float32)})
    changed.save(folder / "changed")
    assert AdemReward(folder / "changed").fingerprint != before


def edit(folder, **recipe):
    description = json.loads((folder / "adem.json").read_text())
    description["recipe"] |= recipe
    (folder / "adem.json").write_text(json.dumps(description))


def test_another_encoder_of_the_same_shape_is_refused(folder, save_bert):
    edit(folder, encoder=save_bert(seed=1))
    with pytest.raises(InputError, match="doesn't match the one that this ADEM was fitted with"):
        AdemReward(folder)(*EXAMPLE)


def test_our_own_hred_is_an_encoder_until_it_is_trained_further(ratings, tmp_path):
    corpus = tmp_path / "corpus.txt"
    examples = (rating.exchange for rating in ratings)
    corpus.write_text("\n\n".join(f"{' '.join(e.context)}\n{e.response}" for e in examples))

    def train(steps):
        hred = {"policy__kind": "hred", "loss__alpha": 0, "train__epochs": 9}
        run_trial(tiny_settings(corpus, train__max_steps=steps, **hred), tmp_path / "trial")

    train(2)
    fitted, tested = fit(ratings, Recipe(encoder=str(tmp_path / "trial/model")).plain())
    fitted.save(tmp_path / "adem")
    assert tested.agreements[0].value > 0.5
    reward = AdemReward(tmp_path / "adem")
    beside_others = reward(3 * EXAMPLE[0], ["", *EXAMPLE[1], "a b c"])
    sent = pickle.dumps(reward)

    train(10)
    with pytest.raises(InputError, match="doesn't match the one that this ADEM was fitted with"):
        AdemReward(tmp_path / "adem")(*EXAMPLE)
    shutil.rmtree(tmp_path / "trial")  # A scorer has the weights, and needs no folder.
    assert pickle.loads(sent)(*EXAMPLE).values[0] == beside_others.values[1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not a fitted ADEM"),
        (lambda folder: (folder / "adem.safetensors").unlink(), "is not a fitted ADEM"),
        (lambda folder: (folder / "adem.safetensors").write_bytes(b"cut"), "is damaged"),
        (lambda folder: (folder / "adem.json").write_text('{"format": 2}'), "format Input should"),
        (lambda folder: edit(folder, members=3), "the weights don't fit"),
    ],
)
def test_a_folder_that_is_not_a_whole_fit_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        AdemReward(folder)(*EXAMPLE)


@pytest.mark.slow
def test_on_public_ratings_the_default_fit_beats_both_baselines(real_data):
    ratings = read_ratings(sorted((real_data / "ratings").glob("*.gz")), (1, 5))
    _, tested = fit(ratings, Recipe(encoder=SENTENCE_ENCODER))
    adem, length, cosine = np.array([row.value for row in tested.agreements]).reshape(3, 3).T
    assert adem.mean() >= 0.52
    assert (adem > np.maximum(length, cosine)).all()
    assert min(tested.wins_as_reference.values()) >= 0.9
    assert min(share for kind, share in tested.wins.items() if kind != "unrelated") >= 0.9
