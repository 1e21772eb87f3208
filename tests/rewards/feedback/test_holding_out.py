import pytest

from raydialog.data.example import Dialogue
from raydialog.data.readers.turns import as_messages
from raydialog.errors import InputError
from raydialog.rewards.feedback.holding_out import split


def rated(conversations, turns):
    """A row for each of the assistant's turns, with all that came before it."""
    rows = []
    for number in range(conversations):
        texts = [f"this is turn {turn} of the chat about item {number}" for turn in range(turns)]
        for end in range(2, turns + 1, 2):
            *context, last = as_messages(texts[:end])
            rows.append(Dialogue((*context, last), (end - 1,)))
    return rows


def test_all_the_contexts_of_a_conversation_lie_in_one_fifth():
    conversations, fifths = split(rated(40, 6), ["file"] * 120)
    assert len(set(conversations)) == 40 and set(fifths) == {0, 1, 2, 3, 4}
    assert (fifths.reshape(40, 3) == fifths[::3, None]).all()


def test_the_order_of_the_rows_has_no_say():
    rows, files = rated(20, 4), ["file"] * 40
    assert split(rows, files)[1].tolist() == split(rows[::-1], files)[1].tolist()[::-1]


def test_many_contexts_of_a_few_conversations_are_refused():
    with pytest.raises(InputError, match="file: the rows come from 3 conversations"):
        split(rated(3, 40), ["file"] * 60)
