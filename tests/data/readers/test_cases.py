"""The kinds of file that users bring, in tests/cases, and what each must be read as."""

import csv
import gzip
import json
import random
from pathlib import Path

import pandas as pd
import pytest

from raydialog.config.data import DataSettings
from raydialog.data.prepare import prepare
from raydialog.errors import InputError

CASES = Path(__file__).parents[2] / "cases"
RULE = "system: You are the repair desk. Never promise a refund."
BROKEN, PLUGGED = "user: My lamp is broken.", "Is the lamp plugged in?"
YES, REPLACE = "user: Yes, the lamp is.", "Then we will replace the lamp."
STOCK = ["user: Any spare lamp?", "assistant: ", 'tool: {"left": 17}', "We have 17 of that lamp."]
TWO = [[BROKEN, PLUGGED], [BROKEN, f"assistant: {PLUGGED}", YES, REPLACE]]
WELCOME = "assistant: Welcome to the lamp desk."
# For each file, how many pairs it has, and those about the lamp.
EXPECTED = {
    "system_message.jsonl": (6, [[RULE, BROKEN, PLUGGED]]),
    "system_column.jsonl": (6, [[RULE, BROKEN, PLUGGED]]),
    "system_as_reply.jsonl": (3, [[BROKEN, PLUGGED]]),
    "weight_zero.jsonl": (
        6,
        [
            [
                *(BROKEN, "assistant: Not my problem, buy another lamp."),
                *("user: Please be polite.", PLUGGED),
            ]
        ],
    ),
    "kto_label.jsonl": (6, [[BROKEN, PLUGGED]]),
    "dpo_sharegpt.jsonl": (12, TWO),
    "hh.jsonl": (6, [[BROKEN, PLUGGED]]),
    "dolly.jsonl": (
        6,
        [
            [
                "user: How long is the lamp's guarantee?\n\n"
                "The lamp was launched in 2019. It has a two-year guarantee.",
                "The lamp is covered for two years.",
            ]
        ],
    ),
    "alpaca.jsonl": (6, [[BROKEN, PLUGGED]]),
    "prompt_only.jsonl": (6, [[BROKEN, None]]),
    "prompt_completion_chat.jsonl": (6, [[BROKEN, PLUGGED]]),
    "function_call.jsonl": (6, [STOCK]),
    "sharegpt_tools.jsonl": (6, [STOCK]),
    "parts_value.jsonl": (6, [[BROKEN, PLUGGED]]),
    "support_export.csv": (12, TWO),
    "labelled_lines.txt": (6, [[WELCOME, BROKEN, PLUGGED]]),
}


def corpus_of(path, **settings):
    return prepare(DataSettings(path=str(path), **settings))


def examples_of(path, **settings):
    splits = corpus_of(path, **settings).splits
    return [example for split in splits for example in split.examples(range(len(split)))]


def pairs_of(path, **settings):
    return [
        [*(f"{turn.role}: {turn.content}" for turn in each.messages), each.reference]
        for each in examples_of(path, **settings)
    ]


def about_the_lamp(pairs):
    return [pair for pair in pairs if "lamp" in str(pair)]


def rows_of(name):
    return [json.loads(line) for line in (CASES / name).read_text().splitlines()]


def for_things(row):
    """A row for each of a few things, with its name in place of THING."""
    things = ("lamp", "kettle", "oven", "phone")
    return [json.loads(json.dumps(row).replace("THING", thing)) for thing in things]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_case_gives_its_pairs(name):
    pairs = pairs_of(CASES / name)
    assert (len(pairs), about_the_lamp(pairs)) == EXPECTED[name]


@pytest.mark.parametrize("name", [*EXPECTED, "long_chat.jsonl", "label_replies.jsonl"])
def test_a_copy_that_was_saved_another_way_reads_the_same(name, tmp_path):
    text = (CASES / name).read_text()
    (tmp_path / name).write_bytes(("\ufeff\n" + text + "\n").replace("\n", "\r\n").encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode()))
    if name.endswith(".jsonl"):
        rows = [{key.title(): value for key, value in row.items()} for row in rows_of(name)]
        (tmp_path / "list.json").write_text(json.dumps(rows, indent=2))
        pd.DataFrame(rows).to_parquet(tmp_path / "table.parquet")
        pd.DataFrame(rows).to_csv(tmp_path / "pandas.csv", sep=";")
    if name.endswith(".csv"):
        for number, separator in enumerate(";\t|"):
            with (tmp_path / f"{number}.csv").open("w", newline="") as file:
                file.write("Export of January\n\n")
                csv.writer(file, delimiter=separator).writerows(csv.reader(text.splitlines()))
    expected = pairs_of(CASES / name)
    for copy in tmp_path.iterdir():
        assert pairs_of(copy) == expected, copy.name


def test_replies_that_the_system_prompt_names_link_no_chats():
    splits = corpus_of(CASES / "label_replies.jsonl").splits
    assert sum(len(set(split.conversations)) for split in splits) == 12


def test_what_is_left_out_is_counted_and_unused_columns_are_named(caplog):
    assert corpus_of(CASES / "kto_label.jsonl").unused_columns == ()
    assert "skipped replies that are marked as bad: 6" in caplog.text
    assert corpus_of(CASES / "dolly.jsonl").unused_columns == ("category",)
    assert corpus_of(CASES / "hh.jsonl").unused_columns == ("rejected",)


def test_columns_and_tools_travel_with_their_examples(write_rows):
    tools = [{"type": "function", "function": {"name": "stock"}}]
    row = {"prompt": "My THING is broken.", "Right Answer": ["THING"], "tools": json.dumps(tools)}
    for example in examples_of(write_rows(for_things(row))):
        assert example.columns["Right Answer"][0] in example.messages[0].content
        assert (example.tools, example.is_text, example.reference) == (tools, True, None)


@pytest.mark.parametrize("name", ["function_call.jsonl", "sharegpt_tools.jsonl"])
def test_a_call_is_written_as_chat_templates_expect_it(name):
    call = examples_of(CASES / name)[0].messages[1].as_dict()["tool_calls"]
    assert call == [{"type": "function", "function": {"name": "stock", "arguments": "{}"}}]


USER = {"role": "user", "content": "My THING is broken."}
GOOD = {"role": "assistant", "content": "Is the THING plugged in?"}
BAD = {"role": "assistant", "content": "No."}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": USER["content"], "chosen": GOOD["content"], "rejected": "No."},
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": USER["content"], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": f"\n\nHuman: {USER['content']}\n\nAssistant:", "chosen": GOOD["content"]},
        {"messages": [USER, BAD], "chosen": GOOD["content"]},
        {"messages": [USER], "completion": GOOD["content"]},
        {"messages": [USER, GOOD], "prompt": "unused", "label": 2},
        {"instruction": USER["content"], "output": GOOD["content"], "history": []},
    ],
)
def test_other_layouts_of_the_same_kinds(write_rows, row):
    assert about_the_lamp(pairs_of(write_rows(for_things(row)))) == [[BROKEN, PLUGGED]]


@pytest.mark.parametrize("mark", [{"label": 0}, {"label": "FALSE"}, {"weight": 0.0}])
def test_a_row_that_is_marked_as_bad_is_never_taught(write_rows, mark):
    rows = for_things({"messages": [USER, GOOD]}) + for_things({"messages": [USER, BAD]} | mark)
    assert about_the_lamp(pairs_of(write_rows(rows))) == [[BROKEN, PLUGGED]]


def test_a_label_is_no_judgement_of_a_prompt_or_among_classes(write_rows):
    assert len(pairs_of(write_rows(for_things({"prompt": [USER], "label": False})))) == 4
    classes = [row | {"label": n} for n, row in enumerate(for_things({"messages": [USER, GOOD]}))]
    assert len(pairs_of(write_rows(classes))) == 4


def test_whether_system_replies_is_decided_for_the_whole_file(write_rows):
    def rows(replier):
        turns = [{"speaker": "user", "text": USER["content"]}]
        return for_things({"turns": [*turns, {"speaker": replier, "text": GOOD["content"]}]})

    assert len(pairs_of(write_rows(rows("system")))) == 4
    assert len(pairs_of(write_rows(rows("agent")[:3] + rows("system")[3:]))) == 3


def test_messages_in_any_order_are_sorted_by_their_time(tmp_path):
    header, *lines = (CASES / "support_export.csv").read_text().splitlines()
    random.Random(0).shuffle(lines)
    (tmp_path / "a.csv").write_text("\n".join([header, *lines]))
    assert sorted(pairs_of(tmp_path / "a.csv")) == sorted(pairs_of(CASES / "support_export.csv"))


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([{"Q": USER["content"], "A": GOOD["content"]}], {"context": "q", "response": "A"}),
        ([{"log": [USER, GOOD], "prompt": "x", "reply": "y"}], {"messages": "log"}),
        (
            [
                {"id": "THING", "who": "customer", "said": USER["content"]},
                {"id": "THING", "who": "agent", "said": GOOD["content"]},
            ],
            {"dialogue_id": "id", "speaker": "who", "text": "said"},
        ),
    ],
)
def test_any_table_is_read_once_its_columns_are_named(write_rows, rows, columns):
    path = write_rows([row for each in for_things(rows) for row in each])
    assert about_the_lamp(pairs_of(path, columns=columns)) == [[BROKEN, PLUGGED]]
    with pytest.raises(InputError, match=r"line 1: data.columns.system=rules: no such column"):
        pairs_of(path, columns=columns | {"system": "rules"})


def test_an_unknown_table_is_refused_with_the_way_on(write_rows):
    with pytest.raises(InputError, match=r"line 1: .*\['q', 'a'\].*data.columns.context"):
        pairs_of(write_rows([{"q": "a", "a": "b"}]))


def test_parlai_files_are_refused():
    with pytest.raises(InputError, match=r"chats_\w+.txt, line 1: .* tabs .* ParlAI"):
        pairs_of(CASES / "parlai")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{n} {text}", "numbers"),
        ("{text}\t{text}", "tabs"),
        ("L{n} +++$+++ {text}", "separators"),
        ('{{"text": "{text}"}}', "JSON"),
        ("[09:0{n}] {text}", "a time"),
        ("Speaker {n}: {text}", "labels such as 'speaker 1'"),
    ],
)
def test_lines_with_another_structure_are_never_plain_turns(tmp_path, line, cause):
    lines = (line.format(n=n, text=f"turn {n} of {d}") for d in range(5) for n in (1, 2, 3, 4))
    (tmp_path / "a.txt").write_text("\n".join(lines))
    with pytest.raises(InputError, match=f"a.txt, line 1: the lines have .*{cause}"):
        pairs_of(tmp_path / "a.txt")


def test_a_small_model_reads_the_instructions_whatever_is_cut():
    corpus = corpus_of(CASES / "long_chat.jsonl", max_context=8)
    pairs, tokenizer = range(len(corpus.train)), corpus.tokenizer
    contexts = list(corpus.train.batch(pairs).contexts)
    rule = "<system> you are the repair desk . never promise a refund . "
    assert all(tokenizer.spelled(tokens).startswith(rule) for tokens in contexts)
    assert tokenizer.spelled(contexts[3]) == rule + "do . can i have a refund ?"
    messages = [example.messages for example in corpus.train.examples(pairs)]
    assert list(tokenizer.encode_contexts(messages, 8)) == contexts
