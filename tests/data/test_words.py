import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from raydialog.data.words import join_words, words

AWKWARD = [*"aN3'’-.,:/$\"( )_#İΣß猫カー。ไ้कि\u0301\u200d\ufe0f👩🏽🇫<", "n't", "'s", "'ve", "..."]
texts = st.text() | st.lists(st.sampled_from(AWKWARD), max_size=14).map("".join)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Isn't it $3.50?", "is n't it $ 3.50 ?"),
        ("I’m in at 10:30, o'clock-ish...", "i 'm in at 10:30 , o'clock-ish ..."),
        ("shouldn't've", "should n't 've"),
        ("'Quoted' too.Far", "' quoted ' too . far"),
        ("Cafe\u0301 CAFÉ", "café café"),
        ("नमस्ते दुनिया।", "नमस्ते दुनिया ।"),
        ("مَرْحَبًا، Привет", "مَرْحَبًا ، привет"),
        ("안녕하세요 친구", "안녕하세요 친구"),
        ("我要2张ticket。", "我 要 2 张 ticket 。"),
        ("ไม่ได้", "ไ ม่ ไ ด้"),
        ("ok👩🏽‍💻🇫🇷❤️", "ok 👩🏽‍💻 🇫🇷 ❤️"),
        ("<eos>", "< eos >"),
    ],
)
def test_words(text, expected):
    assert words(text) == expected.split()


@pytest.mark.parametrize(
    "text", ['i can\'t pay $30 (or 5%), he said "no way"!', "我要去北京。", "rated 8.5/10, #1"]
)
def test_ordinary_text_is_joined_as_it_was_written(text):
    assert join_words(words(text)) == text


@settings(max_examples=600)
@given(st.lists(texts, max_size=4), st.randoms(use_true_random=False))
def test_any_order_of_words_survives_joining(sources, random):
    vocabulary = [word for text in sources for word in words(text)]
    assert words(join_words(vocabulary)) == vocabulary
    random.shuffle(vocabulary)
    assert words(join_words(vocabulary)) == vocabulary


@given(st.text(st.characters(categories=["Lo", "Nd", "Po", "So", "Zs"], max_codepoint=0x900)))
@example("א ב")
def test_only_spaces_are_lost(text):
    assert "".join(words(text)) == "".join(words("".join(text.split())))
    assert bool(words(text)) == bool(text.strip())
