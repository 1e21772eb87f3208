"""Our prompts against `apply_chat_template`'s, on the real templates that TRL ships."""

import json
import random
import re
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers

from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare
from raydialog.data.readers.turns import as_messages
from raydialog.data.tokenizers.pretrained import SubwordTokenizer
from raydialog.errors import InputError
from tests.data.readers.test_cases import CASES
from tests.tiny_pretrained import CHATML, chat_tokenizer

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# These are for images, and read a message's content only as a list of parts.
FOR_IMAGES = ("idefics", "llava", "smolvlm")
NAMES = [
    file.stem
    for file in sorted(TEMPLATES.glob("*.jinja"))
    if not file.stem.endswith("_training") and not file.stem.startswith(FOR_IMAGES)
]
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "A part."}}}
FUNCTION = {"name": "stock", "description": "Counts parts.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "stock", "arguments": {"x": "a"}},
}
HELLO = [{"role": "user", "content": "w1"}]


def both(folder, template, **arguments):
    """Our tokeniser and transformers' own, with the template's tokens as special ones."""
    specials = re.findall(r"<[|｜]?[\w▁]+[|｜]>|<\|\w+>|<\w+_of_turn>|\[/?INST\]", template)
    theirs = chat_tokenizer(template, sorted(set(specials)))
    theirs.add_special_tokens({"bos_token": "<begin>"})
    theirs.save_pretrained(folder)
    transformers.LlamaConfig(max_position_embeddings=100_000).save_pretrained(folder)
    return SubwordTokenizer.read(str(folder), arguments), theirs


def shipped(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def conversation(rng, has_system, has_tools):
    def said(role):
        words = rng.choices(
            ["w1", "w2", "naïve", "\n", " ", "{{x}}", '"', "?"], k=rng.randint(0, 9)
        )
        return {"role": role, "content": "w" + " ".join(words)}

    messages = [said("system")] * has_system
    for _ in range(rng.randint(0, 3)):
        messages.append(said("user"))
        if has_tools and rng.random() < 0.5:
            messages.append({"role": "assistant", "content": "", "tool_calls": [CALL]})
            messages.append(said("tool") | {"tool_call_id": CALL["id"], "name": "stock"})
        messages.append(said("assistant"))
    return [*messages, said("user")]


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_is_the_templates_own_with_whole_turns_cut(name, tmp_path):
    ours, theirs = both(tmp_path, shipped(name))
    rng, compared = random.Random(name), 0
    for has_system, has_tools in [(s, t) for s in (False, True) for t in (False, True)] * 2:
        messages, tools = conversation(rng, has_system, has_tools), TOOLS if has_tools else None
        starts = [place for place, message in enumerate(messages) if message["role"] == "user"]
        options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
        try:
            kept = (messages[:has_system] + messages[start:] for start in starts)
            prompts = [theirs.apply_chat_template(each, tools=tools, **options) for each in kept]
        except Exception:  # The template has no place for one of the roles.
            continue
        for limit in (len(prompts[0]), rng.randint(len(prompts[-1]), len(prompts[0]))):
            found = ours.encode_contexts([as_messages(messages)], limit, [tools]).tokens.tolist()
            assert found == next(prompt for prompt in prompts if len(prompt) <= limit)
        compared += 1
    assert compared >= 2

    # A reference goes on as the template would, wherever the template goes on from its prompt.
    reference = ours.encode_responses(["w2 w3"], 99)
    taught = ours.template.text(as_messages(HELLO)) + ours.spelled(reference.tokens.tolist())
    answered = [*HELLO, {"role": "assistant", "content": "w2 w3"}]
    whole = theirs.apply_chat_template(answered, tokenize=False, enable_thinking=False)
    if whole.startswith(ours.template.text(as_messages(HELLO))):
        assert whole.startswith(taught.removesuffix(ours.spelled([ours.end])))
    assert ours.decode(reference) == ["w2 w3"]


@pytest.mark.parametrize(
    ("name", "arguments", "cue", "taught"),
    [
        ("qwen3", {}, "assistant\n<think>\n\n</think>\n\n", "w2<|im_end|>"),
        ("qwen3", {"enable_thinking": True}, "assistant\n", "<think>\n\n</think>\n\nw2<|im_end|>"),
        ("qwen3_thinking_2507", {}, "<think>\n", "\n</think>\n\nw2<|im_end|>"),
        ("smollm2", {}, "assistant\n", "w2<|im_end|>"),
        ("phi3_5", {}, "<|assistant|>\n", "w2<|end|>"),
        ("gptoss", {}, "assistant", "<|channel|>final<|message|>w2<|return|>"),
        ("glm4moe", {}, "<think></think>", "\nw2<|user|>"),
    ],
)
def test_how_a_reply_begins_and_ends(tmp_path, name, arguments, cue, taught):
    ours, _ = both(tmp_path, shipped(name), **arguments)
    assert ours.template.text(as_messages(HELLO)).endswith(cue)
    assert ours.spelled(ours.encode_responses(["w2"], 99).tokens.tolist()) == taught


def test_an_argument_that_the_template_never_reads_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"policy.template.enable_thinking: .* doesn't read it"):
        both(tmp_path, CHATML, enable_thinking=True)


def test_the_date_is_todays_unless_it_is_pinned(tmp_path):
    ours, _ = both(tmp_path, shipped("llama3_2"))
    assert datetime.now().strftime("%d %b %Y") in ours.template.text(as_messages(HELLO))
    assert "03 Feb 2001" in ours.on_day(datetime(2001, 2, 3)).template.text(as_messages(HELLO))


def test_a_strict_template_gets_turns_that_alternate_from_the_user(tmp_path):
    ours, _ = both(tmp_path, shipped("gemma3"))
    roles = ["assistant", "user", "user"]
    messages = as_messages([{"role": role, "content": f"w{n}"} for n, role in enumerate(roles)])
    assert re.search(r"model\nw0<.*user\nw1\n\nw2<", ours.template.text(messages), re.S)


@pytest.mark.parametrize(
    ("name", "case", "problem"),
    [
        ("gemma", "system_message", "refuses a conversation of system, user: System role not"),
        ("phi3_5", "function_call", "leaves out tool messages"),
    ],
)
def test_data_that_a_template_has_no_place_for_is_refused(tmp_path, name, case, problem):
    settings = DataSettings(path=str(CASES / f"{case}.jsonl"), max_context=999)
    with pytest.raises(InputError, match=problem):
        prepare(settings, both(tmp_path, shipped(name))[0])


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "qwen2_5", "mistral_nemo"])
def test_cut_prompts_are_counted_exactly(tmp_path, write_rows, name):
    rng, (ours, _) = random.Random(0), both(tmp_path, shipped(name))
    kinds = [(rng.random() < 0.5, rng.random() < 0.3) for _ in range(30)]
    reply = [{"role": "assistant", "content": "w1"}]
    rows = [{"messages": conversation(rng, *k) + reply, "tools": TOOLS * k[1]} for k in kinds]
    path = str(write_rows(rows))
    whole = prepare(DataSettings(path=path, max_context=9999), ours).train
    lengths = whole.batch(range(len(whole))).contexts.lengths
    limit = sorted(lengths.tolist())[len(lengths) * 3 // 4]
    split = prepare(DataSettings(path=path, max_context=limit), ours, may_stretch=True).train
    assert split.cut_prompts.any() and split.cut_prompts.tolist() == (lengths > limit).tolist()


def test_instructions_that_cannot_fit_are_refused_with_the_limit(tmp_path):
    settings = DataSettings(path=str(CASES / "long_chat.jsonl"), max_context=60)
    with pytest.raises(InputError, match=r"take \d+ tokens, but data.max_context is 60; raise it"):
        prepare(settings, both(tmp_path, CHATML)[0])


def test_a_rows_tools_are_in_its_prompt(tmp_path, write_rows, caplog):
    ours, theirs = both(tmp_path, shipped("qwen2_5"))
    rows = [{"prompt": f"w{number}", "tools": json.dumps(TOOLS)} for number in range(3)]
    split = prepare(DataSettings(path=str(write_rows(rows)), max_context=999), ours).train
    messages = [split.examples([0])[0].messages[0].as_dict()]
    expected = theirs.apply_chat_template(messages, tools=TOOLS, add_generation_prompt=True)
    assert split.batch([0]).contexts.tokens.tolist() == expected["input_ids"]
    assert "leaves out `tools`" not in caplog.text
    prepare(DataSettings(path=str(write_rows(rows))), both(tmp_path, CHATML)[0])
    assert "leaves out `tools`" in caplog.text
