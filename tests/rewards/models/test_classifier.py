import pytest
import torch

from raydialog.config.rewards import ClassifierSettings
from raydialog.errors import InputError
from raydialog.rewards.models.scoring import ClassifierReward
from tests.tiny import asked

EXAMPLE = asked([["where to ?", "the sea"]], ["book a room"], ["it is late"])


@pytest.fixture(scope="module")
def moods(save_bert):
    return save_bert("BertForSequenceClassification", id2label={0: "SAD", 1: "GLAD", 2: "CALM"})


def logits(folder, *texts):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    return AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits[0]


def reward(model, **options):
    return ClassifierReward(ClassifierSettings(model=model, **options))


@pytest.mark.parametrize(
    ("pair_with", "before"),
    [
        ("nothing", []),
        ("context", ["Assistant: where to ?\nUser: the sea"]),
        ("reference", ["book a room"]),
    ],
)
def test_the_reward_is_the_probability_of_the_label(moods, pair_with, before):
    expected = logits(moods, *before, "it is late").softmax(0)[1].item()
    scores = reward(moods, label="glad", pair_with=pair_with)(*EXAMPLE)
    assert scores == pytest.approx([expected], abs=1e-5)


def test_a_single_output_needs_no_label(save_bert):
    folder = save_bert("BertForSequenceClassification", num_labels=1)
    expected = logits(folder, "it is late").sigmoid().item()
    assert reward(folder)(*EXAMPLE) == pytest.approx([expected], abs=1e-5)


def test_a_score_does_not_depend_on_its_neighbours(moods, sentences):
    torch.set_num_threads(1)  # As in a scorer actor. Several round a batch's rows differently.
    glad = reward(moods, label="glad")
    alone = [glad(*asked([[]], [""], [sentence]))[0] for sentence in sentences]
    assert glad(*asked([[]] * 40, [""] * 40, sentences)).tolist() == alone


@pytest.mark.parametrize(("weight", "worst"), [(1, 0), (-1, 1)])
def test_silence_scores_worst_under_either_sign(moods, weight, worst):
    assert reward(moods, label="sad", weight=weight)(*asked([[]], ["sea"], [""])).tolist() == [
        worst
    ]


@pytest.mark.parametrize("label", [None, "cross"])
def test_a_missing_label_lists_the_choices(moods, label):
    with pytest.raises(InputError, match="one of SAD, GLAD, CALM"):
        reward(moods, label=label)(*EXAMPLE)


def test_a_model_with_no_trained_head_is_refused(bert):
    with pytest.raises(InputError, match="not a trained sequence classifier"):
        reward(bert)(*EXAMPLE)
