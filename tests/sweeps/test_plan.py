import pytest

from raydialog.config.loading import load_experiment
from raydialog.distributed import backend
from raydialog.errors import InputError
from raydialog.sweeps.plan import Planner


def planned(overrides, earlier=None):
    """Each trial's settings by name, if it may join the earlier ones."""
    experiment = load_experiment("demo", overrides.split())
    planner = Planner(experiment, earlier or {}, backend.draw)
    trials = [trial for config in planner.configs for trial in planner.trial_set(config)]
    planner.check_extends(trials, "out")
    return {trial.name: trial.settings for trial in trials}


def test_every_settings_first_seed_goes_first():
    names = ["alpha=0,seed=0", "alpha=0.1,seed=0", "alpha=0,seed=1", "alpha=0.1,seed=1"]
    assert list(planned("seed=0,1")) == names


def test_a_trial_keeps_its_name_when_another_key_is_searched():
    earlier = planned("seed=0 loss.alpha=0.1")
    now = planned("seed=0 loss.alpha=0.1,1 train.epochs=9 actors.samplers=2", earlier)
    assert list(now) == ["seed=0", "alpha=1,seed=0"]


def test_other_settings_never_get_an_earlier_trials_folder():
    earlier = planned("seed=0 loss.alpha=0.1 train.learning_rate=[0.1] critic.learning_rate=0.002")
    more = "seed=0 loss.alpha=0.1 train.learning_rate=0.1 critic.learning_rate=0.1,0.002"
    now = planned(more, earlier)
    assert len(now) == 2
    assert now["learning_rate=0.1,seed=0"] == earlier["learning_rate=0.1,seed=0"]


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("seed=0,1 train.lag=1", "train.lag was 0, now 1"),
        ("seed=0", "seed was 1, now 0"),
        ("seed=0,1 loss.alpha=0,0.2", "loss.alpha was 0.1, now 0"),
    ],
)
def test_a_sweep_may_grow_but_not_change(overrides, said):
    with pytest.raises(InputError, match=said):
        planned(overrides, planned("seed=0,1"))


def test_a_search_over_kinds_resumes():
    earlier = planned("reward.kind=semantic,overlap")
    assert planned("reward.kind=semantic,overlap", earlier) == earlier


def test_names_are_safe_folders_and_stay_apart():
    names = list(planned("seed=0 loss.alpha=0 data.path=../a/b,../a_b,../A_b"))
    assert len({name.lower() for name in names}) == 3
    assert not any("/" in name for name in names)


def test_more_random_draws_extend_a_search():
    search = "seed=0,1 loss.alpha=0.001..10:log policy.width=8..64 tuner.method=random"
    earlier = planned(f"{search} tuner.draws=3")
    now = planned(f"{search} tuner.draws=5", earlier)
    assert (len(earlier), len(now)) == (6, 10) and earlier.items() <= now.items()
    assert all(0.001 <= each.loss.alpha <= 10 for each in now.values())


def test_optuna_knows_its_first_round_and_refuses_to_lose_a_setting():
    earlier = planned("seed=0,1 loss.alpha=1..10 tuner.method=optuna")
    assert len(earlier) == 4 * 2
    assert planned("seed=0,1 loss.alpha=1..20 tuner.method=optuna", earlier) == earlier
    with pytest.raises(InputError, match="other settings"):
        planned("seed=0,1 loss.alpha=11..20 tuner.method=optuna", earlier)
