import pickle
from collections import Counter

import pytest

from raydialog.config.data import DataSettings
from raydialog.data.example import Message
from raydialog.data.tokenizers.tokenizer import fit_tokenizer, load_tokenizer
from raydialog.data.words import words
from raydialog.errors import InputError
from raydialog.sequences import Sequences

TEXT = "the cat isn't the hat, the <eos> 猫が好き नमस्ते"


def fitted(text=TEXT, **settings):
    return fit_tokenizer(Counter(words(text)), DataSettings(**settings))


@pytest.fixture(params=[{"tokens": "words"}, {"tokens": "bpe", "vocabulary": 60}])
def tokenizer(request):
    return fitted(**request.param)


def test_ids_follow_frequency_and_limits_keep_the_newest_context():
    tokenizer = fitted("b a b c b a", vocabulary=7)
    assert tokenizer.tokens() == ["<unk>", "<bos>", "<eos>", "<user>", "<system>", "b", "a"]
    turns = [Message("assistant", "a b"), Message("user", "c")]
    assert list(tokenizer.encode_contexts([turns, []], 9)) == [[4, 6, 5, 3, 0], [3]]
    assert list(tokenizer.encode_contexts([turns], 3)) == [[5, 3, 0]]
    assert list(tokenizer.encode_responses(["", "a", "a b"], 2)) == [[2], [6, 2], [6, 5]]


def test_text_survives_and_a_literal_end_token_is_text(tokenizer):
    encoded = tokenizer.encode_responses([TEXT], 200)
    assert encoded.tokens.tolist().index(tokenizer.end) == len(encoded.tokens) - 1
    assert words(tokenizer.decode(encoded)[0]) == words(TEXT)


def test_special_tokens_decode_to_nothing(tokenizer):
    specials = [0, tokenizer.start, tokenizer.end, *tokenizer.markers]
    assert tokenizer.decode(Sequences.of([specials, []])) == ["", ""]


def test_saved_and_pickled_copies_agree(tokenizer):
    expected = list(tokenizer.encode_responses([TEXT, "that chat ñ"], 200))
    for copy in (load_tokenizer(tokenizer.files()), pickle.loads(pickle.dumps(tokenizer))):
        assert list(copy.encode_responses([TEXT, "that chat ñ"], 200)) == expected
        assert copy.files() == tokenizer.files()


def test_bpe_is_deterministic_sized_and_ordered_by_use():
    first, *others = (fitted(tokens="bpe", vocabulary=60) for _ in range(5))
    assert all(other.files() == first.files() for other in others)
    assert first.size == 60
    uses = Counter(first.encode_responses([TEXT], 200).tokens.tolist())
    counts = [uses[token] for token in range(5, 60)]
    assert counts == sorted(counts, reverse=True)
    assert first.decode(first.encode_responses(["that chat"], 99)) == ["that chat"]


@pytest.mark.parametrize("tokens", ["words", "bpe"])
def test_a_vocabulary_with_no_room_is_refused(tokens):
    with pytest.raises(InputError, match=r"data\.vocabulary is 4"):
        fitted(tokens=tokens, vocabulary=4)


@pytest.mark.parametrize(
    ("content", "message"), [(b"{", "damaged"), (b"[]", "damaged"), (b'{"format": 2}', "format 2")]
)
def test_a_bad_file_is_refused(content, message):
    with pytest.raises(InputError, match=message):
        load_tokenizer({"vocabulary.json": content})
