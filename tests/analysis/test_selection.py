import pytest

from raydialog.analysis.cautions import cautions
from raydialog.analysis.verdict import analyse
from raydialog.errors import InputError


def test_another_metric_picks_among_the_saved_models_but_never_a_collapsed_one(sweep_of):
    trial = {"nll": [2, 3, 4], "reward": [0, 9, 5]}
    out = sweep_of({0.1: [trial]})
    assert analyse([out]).settings[0].estimate("epoch").mean == 1
    by_reward = analyse([out], by="reward")
    assert by_reward.verdicts[0].model.folder == out / "a0.1-s0" / "last"
    assert by_reward.settings[0].estimate("reward").mean == 5
    (note,) = cautions(by_reward)
    assert "a0.1-s0: 10, 30. In 1 trial a better one was not saved" in note

    out = sweep_of({0.1: [trial | {"collapsed": [False, False, True]}]})
    assert analyse([out], by="reward").settings[0].estimate("epoch").mean == 1


def test_the_best_model_is_the_best_seed_by_the_metric_that_ranks(sweep_of):
    out = sweep_of({1: [{"nll": 2, "distinct2": 0.1}, {"nll": 3, "distinct2": 0.1004}]})
    assert analyse([out], by="distinct2").verdicts[0].model.folder == out / "a1-s1" / "model"


def test_a_setting_is_judged_by_its_mean_not_its_luckiest_seed(sweep_of):
    assert analyse([sweep_of({0: [2, 2], 1: [1, 4]})]).verdicts[0].best.label == "α = 0"


def test_the_lone_survivor_of_a_failing_setting_does_not_win(sweep_of):
    failed = {"nll": 1, "status": "failed"}
    assert analyse([sweep_of({0: [2, 2, 2], 1: [1, failed, failed]})]).verdicts[0].best.is_control


def test_a_tie_goes_to_the_control(sweep_of):
    assert analyse([sweep_of({1: [2, 3], 0: [2, 3]})]).verdicts[0].best.is_control


def test_running_trials_count_only_until_one_has_ended(sweep_of):
    running = {"nll": 9, "status": "running"}
    assert analyse([sweep_of({0: [running]})]).settings[0].estimate("nll").mean == 9
    assert analyse([sweep_of({0: [running, 2]})]).settings[0].estimate("nll").mean == 2


def test_saturation_is_the_first_crossing_of_a_level_that_all_settings_share(sweep_of):
    curves = {0: [0.02, 0.02, 0.02], 0.1: [0.1, 0.2, 0.2], 1: [0.0, 0.1, 0.2]}
    out = sweep_of({a: [{"nll": [3, 2, 1], "distinct2": curve}] for a, curve in curves.items()})
    analysis = analyse([out], by="saturation")
    # The level is 0.9 x 0.2: never reached (3 + 1), then 0.8 of the way from 0.1 to 0.2, twice.
    epochs = [setting.estimate("saturation").mean for setting in analysis.settings]
    assert epochs == pytest.approx([4, 1.8, 2.8])
    assert analysis.verdicts[0].best.label == "α = 0.1"
    assert analysis.verdicts[0].best.estimate("nll").mean == 2


@pytest.mark.parametrize(("by", "message"), [("blue", "use one of"), ("kl", "no kl column")])
def test_an_unknown_or_unmeasured_metric_is_refused(sweep_of, by, message):
    with pytest.raises(InputError, match=message):
        analyse([sweep_of({0: [2]})], by)
