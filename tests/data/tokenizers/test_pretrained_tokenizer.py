import pickle
from functools import cache

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare
from raydialog.data.readers.turns import as_messages
from raydialog.data.tokenizers.pretrained import SubwordTokenizer, plain_template
from raydialog.data.tokenizers.tokenizer import load_tokenizer
from raydialog.errors import InputError
from tests.tiny_pretrained import WINDOW, save_tiny

GPT2, T5 = "distilbert/distilgpt2", "google/flan-t5-small"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Two tickets, please.", "For which day?", "Friday (the 3rd)"]
read = cache(SubwordTokenizer.read)


@cache
def theirs(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def context(name, texts, limit=99):
    return read(name).encode_contexts([as_messages(texts)], limit).tokens.tolist()


def test_a_chat_model_gets_the_tokens_of_its_own_template():
    roles = ["user", "assistant", "user", "assistant"]
    messages = [{"role": r, "content": t} for r, t in zip(roles, [*TEXTS, "Done."], strict=True)]
    template = theirs(CHAT).apply_chat_template
    prompt = template(messages[:3], add_generation_prompt=True)["input_ids"]
    assert context(CHAT, TEXTS) == prompt
    reference = read(CHAT).encode_responses(["Done."], 9).tokens.tolist()
    assert prompt + reference == template(messages)["input_ids"][:-1]  # All but a last newline.


@pytest.mark.parametrize("name", [GPT2, T5])
def test_other_models_get_lines_that_name_the_speakers(name):
    text = (
        "User: Two tickets, please.\nAssistant: For which day?\nUser: Friday (the 3rd)\nAssistant:"
    )
    assert context(name, TEXTS) == theirs(name)(text)["input_ids"]
    reference = read(name).encode_responses(["It is done."], 9)
    words = theirs(name)(" It is done.", add_special_tokens=False)["input_ids"]
    assert reference.tokens.tolist() == [*words, theirs(name).eos_token_id]
    assert read(name).decode(reference) == ["It is done."]


def test_a_long_context_keeps_its_newest_turns_inside_a_whole_template():
    texts = ["Long ago.", "one two three four five six seven eight nine ten", "And now?"]
    assert theirs(GPT2).decode(context(GPT2, texts, 16)) == (
        "Assistant: seven eight nine ten\nUser: And now?\nAssistant:"
    )
    assert (
        theirs(CHAT)
        .decode(context(CHAT, texts, 40))
        .endswith(
            "Hugging Face<|im_end|>\n<|im_start|>user\nAnd now?<|im_end|>\n<|im_start|>assistant\n"
        )
    )


@pytest.mark.parametrize("name", [GPT2, T5])
@given(texts=st.lists(st.text("ab :\nUser", max_size=60), max_size=6), limit=st.integers(12, 60))
def test_any_plain_context_fits_and_ends_with_the_cue_to_reply(name, texts, limit):
    tokens = context(name, texts, limit)
    assert len(tokens) <= limit
    assert tokens[-2:] == context(name, ["Hello"])[-2:]


@pytest.mark.parametrize(("name", "end"), [(GPT2, "<|endoftext|>"), (CHAT, "<|im_end|>")])
def test_a_special_token_in_a_text_is_only_text(name, end):
    reference = read(name).encode_responses([f"a {end} b"], 30)
    assert reference.tokens.tolist().count(read(name).end) == 1
    assert read(name).decode(reference) == [f"a {end} b"]
    ends = [context(name, [text]).count(read(name).end) for text in (f"a {end} b", "a b")]
    assert ends[0] == ends[1]


def test_training_and_use_give_a_context_the_same_tokens(dialogues):
    split = prepare(DataSettings(path=str(dialogues), max_context=60), read(CHAT)).train
    pairs = range(len(split))
    expected = list(split.batch(pairs).contexts)
    for copy in (load_tokenizer(read(CHAT).files()), pickle.loads(pickle.dumps(read(CHAT)))):
        assert (
            list(copy.encode_contexts([each.messages for each in split.examples(pairs)], 60))
            == expected
        )


def test_contexts_shrink_to_the_window_but_replies_do_not(tmp_path):
    fit = read(save_tiny(tmp_path, "gpt2")).within_window
    assert fit(DataSettings(max_context=500, max_response=10)).max_context == WINDOW - 10
    with pytest.raises(InputError, match=r"data.max_response is 99, .* window of 64 tokens"):
        fit(DataSettings())
    with pytest.raises(InputError, match=r"data.max_context is 20, but this model's prompt needs"):
        read(CHAT).within_window(DataSettings(max_context=20))


def test_a_sliding_window_counts_as_the_window(tmp_path):
    fit = read(save_tiny(tmp_path, "mistral", sliding_window=32)).within_window
    assert fit(DataSettings(max_response=10)).max_context == 22


def test_a_template_that_writes_no_text_is_refused(tmp_path):
    save_tiny(tmp_path, "gpt2")
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}x{% endfor %}")
    with pytest.raises(InputError, match="doesn't write the messages' text"):
        read(str(tmp_path))


def test_barts_references_begin_with_its_start_token():
    name = "facebook/bart-large-cnn"
    reference = read(name).encode_responses(["It is done."], 9)
    assert reference.tokens.tolist() == theirs(name)(text_target="It is done.")["input_ids"]
    assert read(name).decode(reference) == ["It is done."]


def test_padding_that_a_tokeniser_was_saved_with_is_no_part_of_its_template():
    tokenizer = transformers.BertTokenizer()
    unpadded = plain_template(tokenizer)
    tokenizer.backend_tokenizer.enable_padding(length=8)
    assert plain_template(tokenizer) == unpadded and unpadded.endswith("[SEP]")
