from collections import Counter

import pytest

from raydialog.data.example import Message
from raydialog.data.readers.turns import as_dialogue, as_messages
from raydialog.errors import InputError


def test_bare_strings_end_with_the_user():
    assert as_messages("hi") == [Message("user", "hi")]
    assert as_messages(["a", "b"]) == [Message("assistant", "a"), Message("user", "b")]
    assert as_messages(["a", " ", "b"]) == [Message("user", "a"), Message("user", "b")]


def test_mappings_and_turns_keep_their_speakers():
    given = [{"Role": "Assistant", "content": "a"}, {"speaker": "user", "text": 7}]
    assert as_messages([*given, Message("assistant", "c")]) == [
        Message("assistant", "a"),
        Message("user", "7"),
        Message("assistant", "c"),
    ]


def test_instructions_and_tools_are_context():
    skipped = Counter()
    dialogue = as_dialogue(
        [
            {"role": "system", "content": "be brief\n"},
            {"role": "user", "content": [{"type": "text", "text": "weather?"}, {"type": "image"}]},
            {"role": "assistant", "content": "I'll look.", "tool_calls": [{"id": "1"}]},
            {"role": "tool", "content": {"rain": True}},
            {"role": "developer", "content": "be briefer"},
            {"role": "assistant", "content": "rain"},
        ],
        skipped,
    )
    assert [turn.as_dict() for turn in dialogue.turns] == [
        {"role": "system", "content": "be brief\n"},
        {"role": "user", "content": "weather?"},
        {"role": "assistant", "content": "I'll look.", "tool_calls": [{"id": "1"}]},
        {"role": "tool", "content": '{"rain": true}'},
        {"role": "system", "content": "be briefer"},
        {"role": "assistant", "content": "rain"},
    ]
    assert dialogue.replies == (5,)
    assert sorted(skipped.values()) == [1, 1]


def test_calls_and_results_among_a_turns_parts_become_turns():
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "17"}
    turns = ["hi", {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    _, calling, answer = (message.as_dict() for message in as_messages(turns))
    assert calling["tool_calls"][0]["function"] == {"name": "f", "arguments": {"x": 1}}
    assert answer == {"role": "tool", "content": "17", "tool_call_id": "1"}


@pytest.mark.parametrize(
    ("key", "speakers", "roles"),
    [
        ("role", "system user", "system user"),
        ("role", "user system user", "user assistant user"),
        ("role", "user system assistant user", "user system assistant user"),
        ("role", "user developer user", "user system user"),
        ("speaker", "system user", "assistant user"),
    ],
)
def test_system_replies_only_where_no_assistant_does(key, speakers, roles):
    turns = [{key: speaker, "text": "x"} for speaker in speakers.split()]
    assert [message.role for message in as_messages(turns)] == roles.split()


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"speaker": "Ann", "text": "x"}, "turn 2: the speaker 'ann'"),
        ({"speaker": "user", "txt": "x"}, "turn 2: no 'text'"),
        ({"text": "x"}, "turn 2: no 'speaker'"),
        (True, "turn 2: expected text"),
        ("\ud83d", "half of a character"),
    ],
)
def test_a_bad_turn_is_named(turn, message):
    with pytest.raises(InputError, match=message):
        as_messages(["hi", turn])
