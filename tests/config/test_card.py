import json

import pytest

from raydialog.config.card import CARD, Card, read_card
from raydialog.config.data import DataSettings
from raydialog.config.policies import RecurrentSettings
from raydialog.storage import Location


@pytest.mark.parametrize(("card_format", "expected"), [(1, 1), (2, 1), (3, 2)])
def test_formats_without_a_split_version_read_as_version_1(tmp_path, card_format, expected):
    card = Card(policy=RecurrentSettings(), data=DataSettings(), synthetic=False)
    content = card.model_dump(mode="json")
    assert content["format"] == 3
    if card_format < 3:
        del content["data"]["split_version"]
    (tmp_path / CARD).write_text(json.dumps(content | {"format": card_format}))
    assert read_card(Location.of(tmp_path)).data.split_version == expected
