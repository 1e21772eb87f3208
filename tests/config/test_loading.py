import pytest

from raydialog.config.experiment import Range
from raydialog.config.keys import flatten, known_keys
from raydialog.config.loading import SHIPPED, load_experiment, shipped_configs
from raydialog.config.settings import Settings
from raydialog.errors import InputError


def test_frames_is_the_papers_search():
    experiment = load_experiment("frames")
    assert experiment.search == {"seed": (0, 1, 2, 3, 4), "loss.alpha": (0, 0.01, 0.1, 1, 10, 100)}
    assert experiment.settings.train.epochs == 20


@pytest.mark.parametrize("seeds", ["[0,1]", "0,1", "[0, 1]", "0,1,1"])
def test_a_list_makes_a_grid_and_a_value_pins_its_key(seeds):
    experiment = load_experiment("frames", [f"seed={seeds}", "loss.alpha=1e-2"])
    assert experiment.grid() == [{"seed": 0}, {"seed": 1}]
    assert experiment.settings.loss.alpha == 0.01


def test_overrides_from_python_may_be_nested(tmp_path):
    experiment = load_experiment("frames", {"seed": range(2), "data": {"path": tmp_path}})
    assert experiment.search["seed"] == (0, 1)
    assert experiment.settings.data.path == str(tmp_path)


def test_train_leaves_the_search_out():
    experiment = load_experiment("frames", search=False)
    assert not experiment.search
    assert experiment.settings.loss.alpha == 0.1
    with pytest.raises(InputError, match="seed has several values"):
        load_experiment("frames", ["seed=0,1"], search=False)


def test_a_path_with_a_comma_is_not_a_list(tmp_path):
    (file := tmp_path / "alpha=0,seed=1").touch()
    assert load_experiment("demo", [f"data.path={file}"]).settings.data.path == str(file)


def test_another_kind_of_reward_drops_the_configs_settings_for_the_old_one():
    assert load_experiment("frames", ["reward.kind=overlap"]).settings.reward.kind == "overlap"


def test_a_pretrained_policy_drops_the_configs_settings_for_a_small_one():
    settings = load_experiment("toy", ["policy.model=mine"]).settings
    assert settings.policy.kind == "pretrained"
    assert (settings.train.batch_size, settings.train.learning_rate) == (8, 2e-5)


def test_a_kind_that_was_not_given_is_not_set():
    assert load_experiment("frames", ["policy.dropout=0.1"]).settings.policy.model_fields_set == {
        "dropout"
    }


def test_choices_may_be_in_any_case():
    settings = load_experiment("frames", ["policy.kind=HRED", "train.device=CPU"]).settings
    assert (settings.policy.kind, settings.train.device) == ("hred", "cpu")


def test_group_estimator_refuses_a_group_of_one():
    with pytest.raises(InputError, match=r"needs loss\.group of at least 2"):
        load_experiment("frames", ["loss.estimator=grpo", "loss.group=1"])


def test_a_range_is_for_a_random_search():
    experiment = load_experiment("frames", ["loss.alpha=1e-2..10:log", "tuner.method=random"])
    assert experiment.search["loss.alpha"] == Range(0.01, 10, log=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss.alhpa=1", "there is no setting loss.alhpa; did you mean loss.alpha"),
        ("epochs=1", "did you mean train.epochs"),
        ("trian.epochs=1", "no setting trian.epochs; did you mean train.epochs"),
        ("reward.vector=x", "did you mean reward.vectors"),
        ("reward.encoder=x", "reward.encoder is not a setting of this reward.kind"),
        ("reward.kind=bleu", "reward.kind=bleu: it should be one of"),
        ("policy.kind=gru", "policy.kind=gru: it should be one of .*pretrained"),
        ("reward.kind=adem", "reward.path must be set"),
        ("loss.alpha=-1", "loss.alpha=-1: it should be greater than or equal to 0"),
        ("loss.alpha=[0,-1]", "loss.alpha=-1"),
        ("loss.alpha=nan", "loss.alpha=nan: it should be a finite number"),
        ("loss.alpha=[]", "at least one"),
        ("loss.alpha=[0,", "one bracket"),
        ("loss.alpha=0.1..1", "add tuner.method"),
        ("loss.alpha", "should be key=value"),
        ("train.epochs=1.5", "train.epochs=1.5"),
        ("sampling=3", "sampling is a group of settings"),
        ("seed=" + ",".join(map(str, range(4000))), "24,000 trials, and the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_override_is_named_in_one_line(override, message):
    with pytest.raises(InputError, match=message) as raised:
        load_experiment("frames", [override])
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_means_what_it_says(tmp_path, encoding):
    text = (
        "Data:\r\n  path: 007\r\n\r\ntrain.learning_rate: 1e-3\r\nseed: 010\r\nloss: {clip: ~}\r\n"
    )
    (file := tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    found = dict(flatten(load_experiment(file).settings.model_dump()))
    assert [found[key] for key in ("data.path", "train.learning_rate", "seed", "loss.clip")] == [
        "007", 0.001, 10, None,
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("loss: {alpha: 1}\nloss.alpha: 2", "loss.alpha is given twice"),
        ("loss:\n\talpha: 1", "line 2"),
        ("", "should hold settings"),
        ("loss: {alpha: '0,1'}", "loss.alpha=0,1: it should be a valid number"),
        ("a: &a {b: 1}\nc: *a", "line 2: an alias"),
    ],
)
def test_a_bad_file_is_named_in_one_line(tmp_path, text, message):
    (file := tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_experiment(file)


def test_a_misspelt_config_suggests_the_nearest():
    with pytest.raises(InputError, match="did you mean frames"):
        load_experiment("frame")


def test_every_shipped_config_has_a_description():
    assert all(shipped_configs().values())


def test_the_manual_has_every_setting():
    manual = "".join(page.read_text() for page in (SHIPPED.parent / "docs").glob("*.md"))
    # Their own pages list these without the prefix.
    elsewhere = ("reward.", "checks.", "rllib.", "partner.held_out.")
    keys = [key for key in known_keys(Settings) if not key.startswith(elsewhere)]
    assert len(keys) > 40
    assert [key for key in keys if f"`{key}`" not in manual] == []
