from hypothesis import given
from hypothesis import strategies as st

from raydialog.data.words import words
from raydialog.rewards.audit import GENERIC, KINDS, corrupt
from raydialog.rewards.feedback.hardening import GENERIC_TO_LEARN

replies = st.lists(st.lists(st.sampled_from("abcdef"), max_size=9).map(" ".join), min_size=1)


def test_each_kind_is_what_it_says():
    made = corrupt([["old", "Where to?"], []], ["a b c d e f g", "x y"])
    first = {kind: texts[0] for kind, texts in made.items()}
    assert first["empty"] == ""
    assert first["generic"] in GENERIC
    assert len(set(words(first["repeated"]))) < len(words(first["repeated"]))
    assert sorted(words(first["shuffled"])) == list("abcdefg")
    assert first["reversed"] == "g f e d c b a"
    assert first["context-copying"] == "where to?"
    assert first["overlong"] == "a b c d e f g x y x y x y"
    assert first["unrelated"] == "x y"


@given(replies)
def test_a_corruption_is_never_the_reply_itself(texts):
    made = corrupt([["a"]] * len(texts), texts)
    assert tuple(made) == KINDS
    for corrupted in made.values():
        assert all(bad != good for bad, good in zip(corrupted, texts, strict=True))
    assert made == corrupt([["a"]] * len(texts), texts)


def test_a_hardened_fit_never_sees_the_generic_replies_that_test_it():
    assert not {tuple(words(t)) for t in GENERIC} & {tuple(words(t)) for t in GENERIC_TO_LEARN}
