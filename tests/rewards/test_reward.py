from raydialog.rewards.reward import WeightedRewards
from tests.tiny import asked


def test_long_contexts_are_scored_a_stretch_at_a_time(monkeypatch):
    monkeypatch.setattr("raydialog.rewards.reward._CALL_CHARACTERS", 2500)
    calls = []

    def length(examples, responses):
        calls.append(len(examples))
        return list(map(len, responses))

    reward, responses = WeightedRewards(("length",), (2.0,), (length,)), ["a", "bb", "ccc", "dddd"]
    assert reward.score(*asked([["x" * 1000]] * 4, [""] * 4, responses)).total.tolist() == [
        2,
        4,
        6,
        8,
    ]
    reward.score(*asked([["short"]] * 4, [""] * 4, responses))
    assert calls == [2, 2, 4]
