"""Which model a run saves, and that nothing but further training ever loses one."""

import json
import shutil

import pytest

import raydialog
from raydialog import InputError
from raydialog.analysis.summary import as_plain_data
from raydialog.analysis.verdict import analyse
from raydialog.policies.model_folder import ModelFolder
from raydialog.training.learner import Learner
from raydialog.training.saved_models import SavedModels
from tests.tiny import train_here, write_dialogues

PURE_RL = {
    "loss__mle": 0,
    "reward__kind": "length",
    "reward__target": 5,
    "train__learning_rate": 0.01,
    "train__epochs": 4,
}


def train_on_version_1_splits(dialogues, output_directory, **overrides):
    """Version 2 leaves these few dialogues too small a validation split to rank checkpoints."""
    return train_here(dialogues, output_directory, data__split_version=1, **overrides)


def weights(folder):
    return ModelFolder.read(folder).fingerprint


def files(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def words(outcome):
    return " ".join(outcome.summary.split())


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return write_dialogues(tmp_path_factory.mktemp("chats") / "chats.jsonl", dialogues=200)


@pytest.fixture(scope="module")
def start(chats, tmp_path_factory):
    out = tmp_path_factory.mktemp("start") / "out"
    return train_here(
        chats, out, loss__alpha=0, train__epochs=6, train__learning_rate=0.02
    ).best_model


@pytest.fixture
def no_training(monkeypatch):
    return lambda: monkeypatch.delattr(Learner, "update")


def test_pure_rl_saves_what_it_learned_and_says_that_it_beat_its_start(chats, start, tmp_path):
    # This reward collapses the replies within an epoch, so evaluate more often.
    options = PURE_RL | {"train__evaluate_every": 6}
    outcome = train_here(chats, tmp_path / "out", train__start_from=start, **options)
    first, best = outcome.results.iloc[0], outcome.results.query("best").iloc[0]
    assert best.sampled_reward > first.sampled_reward and best.train_nll > 1.25 * first.train_nll
    assert weights(outcome.best_model) == best.weights != weights(start)
    assert weights(tmp_path / "out/seed=0/last") == outcome.results.weights.iloc[-1]
    assert "The saved model beats the starting model: sampled reward +" in words(outcome)
    assert "another may differ" in words(outcome) and f"from step {best.step} of" in words(outcome)
    verdict = as_plain_data(analyse([outcome.out]))
    assert verdict["metric"] == "sampled_reward" and verdict["comparisons"][0]["low"] > 0


def test_another_way_to_select_trains_nothing_and_loses_nothing(
    chats, start, tmp_path, no_training
):
    unwatched = PURE_RL | {"train__watch_collapse": False}

    def run(**select):
        return train_here(chats, tmp_path / "out", train__start_from=start, **unwatched, **select)

    by_nll = train_here(
        chats, tmp_path / "out", train__start_from=start, train__select="nll", **PURE_RL
    )
    assert weights(by_nll.best_model) == weights(start)
    assert "The best model is the starting model, from step 0" in words(by_nll)
    no_training()
    by_reward = run(train__select="sampled_reward")
    assert weights(by_reward.best_model) == by_reward.results.weights.iloc[-1]
    assert "among the models that exist" in words(by_reward) and "look 2" in words(by_reward)
    shutil.rmtree(tmp_path / "out/seed=0/checkpoints")
    assert weights(run(train__select="nll").best_model) == weights(start)
    assert weights(tmp_path / "out/seed=0/last") == by_reward.results.weights.iloc[-1]


def test_a_model_that_another_metric_passes_over_is_kept(dialogues, tmp_path, no_training):
    def run(select):
        overfitting = {"train__learning_rate": 0.05, "train__epochs": 12, "loss__alpha": 0}
        return train_on_version_1_splits(
            dialogues, tmp_path / "out", train__select=select, **overfitting
        )

    first = weights(run("nll").best_model)
    no_training()
    assert weights(run("distinct2").best_model) != first
    assert [weights(kept) for kept in (tmp_path / "out/seed=0/kept").iterdir()] == [first]
    assert weights(run("nll").best_model) == first


def test_an_extended_run_chooses_as_a_straight_one_does(dialogues, tmp_path):
    def run(name, steps, every=2):
        recipe = {"train__evaluate_every": every, "train__learning_rate": 0.1}
        return train_on_version_1_splits(
            dialogues, tmp_path / name, train__max_steps=steps, **recipe
        )

    # An odd step whose NLL is the least so far, and less than the next step's.
    nll = run("every step", 14, every=1).results.set_index("step").nll
    end = next(step for step in range(3, 14, 2) if nll[step] == nll.loc[: step + 1].min())
    stopped = weights(run("extended", end).best_model)
    extended, straight = run("extended", end + 1), run("straight", end + 1)
    assert weights(extended.best_model) == weights(straight.best_model) != stopped
    columns = ["step", "nll", "train_reward", "best"]
    rows = extended.results.query("step != @end")[columns]
    assert rows.to_dict("list") == straight.results[columns].to_dict("list")
    assert stopped in map(weights, (tmp_path / "extended/seed=0/kept").iterdir())


def test_a_run_without_its_checkpoints_is_not_extended_from_nothing(dialogues, tmp_path):
    out = tmp_path / "out"
    train_on_version_1_splits(dialogues, out)
    shutil.rmtree(out / "seed=0/checkpoints")
    before = files(out)
    with pytest.raises(InputError, match=r"no whole checkpoint.*train\.start_from="):
        train_on_version_1_splits(dialogues, out, train__epochs=3)
    assert files(out) == before
    assert not train_on_version_1_splits(dialogues, out).failed


@pytest.mark.parametrize(
    "lost", ["model", "model/model.safetensors", "last", "", "conversations.parquet"]
)
def test_the_same_command_restores_what_was_lost(dialogues, tmp_path, lost):
    out = tmp_path / "out"
    first = train_on_version_1_splits(dialogues, out)
    saved, tested = weights(first.best_model), (out / "test.parquet").read_bytes()
    path = out / "seed=0" / lost
    shutil.rmtree(path) if path.is_dir() else path.write_bytes(path.read_bytes()[:99])
    assert (
        weights(train_on_version_1_splits(dialogues, out).best_model)
        == weights(out / "seed=0/last")
        == saved
    )
    assert (out / "test.parquet").read_bytes() == tested


def test_an_extension_that_is_stopped_leaves_no_table_about_another_model(
    dialogues, tmp_path, monkeypatch
):
    out, write = tmp_path / "out", SavedModels.write
    train_on_version_1_splits(dialogues, out, train__epochs=1)

    def write_and_stop(self, model, name):
        write(self, model, name)
        if name == "model":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SavedModels, "write", write_and_stop)
        train_on_version_1_splits(dialogues, out, train__epochs=2)
    assert analyse([out]).verdicts[0].model is None
    with pytest.raises(InputError, match="longer but not shorter"):
        train_on_version_1_splits(dialogues, out, train__epochs=1)
    outcome = train_on_version_1_splits(dialogues, out, train__epochs=2)
    assert weights(outcome.best_model) == outcome.results.query("best").weights.item()


def test_a_run_resumes_after_the_model_that_it_began_from_was_replaced(dialogues, tmp_path):
    first = train_on_version_1_splits(dialogues, tmp_path / "a", train__epochs=1).best_model
    original = weights(first)
    train_on_version_1_splits(dialogues, tmp_path / "b", train__start_from=first, train__epochs=1)
    assert weights(train_on_version_1_splits(dialogues, tmp_path / "a").best_model) != original
    resumed = train_on_version_1_splits(dialogues, tmp_path / "b", train__start_from=first)
    assert resumed.results.epoch.tolist() == [0, 1, 2] and resumed.results.weights[0] == original
    with pytest.raises(InputError, match="starting model has changed"):
        train_on_version_1_splits(
            dialogues, tmp_path / "b", train__start_from=str(tmp_path / "a/seed=0/last")
        )


def test_a_model_with_zeroed_weights_is_refused(start, tmp_path):
    file = shutil.copytree(start, tmp_path / "model") / "model.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(InputError, match=r"model\.safetensors is missing or damaged"):
        raydialog.load(tmp_path / "model")


def test_training_conversations_are_never_scored_as_held_out(tmp_path, caplog):
    def write(extra):
        turns = (
            [f"Is room {n} free on day {n}?", f"Room {n} is free.", f"Book {n}.", f"Booked {n}."]
            for n in range(100)
        )
        file.write_text("".join(json.dumps({"turns": extra + each}) + "\n" for each in turns))

    file = tmp_path / "rooms.jsonl"
    write([])
    model = raydialog.load(train_here(file, tmp_path / "out", train__max_steps=1).best_model)
    trained = set(model.corpus().train.references(range(len(model.corpus().train))))
    write(["Hello.", "Welcome."])
    corpus = model.corpus()
    leaked = sum(text in trained for text in corpus.test.references(range(len(corpus.test))))
    assert 0 < leaked * 3 / 2 < len(corpus.test)
    model.evaluate(corpus, "test")
    assert f"Left out {leaked * 3 // 2} pairs" in caplog.text


def test_a_test_split_that_was_trained_on_gives_no_verdict(chats, start, tmp_path):
    (folder := tmp_path / "copies").mkdir()
    for name in ("train", "valid", "test"):
        shutil.copy(chats, folder / f"{name}.jsonl")
    outcome = train_here(folder, tmp_path / "out", train__start_from=start, train__max_steps=1)
    assert "No verdict: the models were trained on every conversation" in words(outcome)
    model = raydialog.load(outcome.best_model)
    with pytest.raises(InputError, match="trained on every conversation"):
        model.evaluate(model.corpus(), "test")


def test_a_very_long_turn_is_not_stored_with_every_later_response(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for name in ("train", "test"):
        write_dialogues(folder / f"{name}.jsonl")
    (folder / "valid.jsonl").write_text(json.dumps({"turns": ["w1 " * 100_000, *["w2"] * 39]}))
    train_here(folder, tmp_path / "out", train__max_steps=1)
    assert (tmp_path / "out/seed=0/responses.jsonl").stat().st_size < 20 * 5000
