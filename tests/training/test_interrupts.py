import signal

import pytest

import raydialog
from raydialog.training.learner import Learner
from raydialog.training.scoring import Scorer
from tests.tiny import train_here, untimed

STEPS = {"train__max_steps": 5, "train__evaluate_every": 5}


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A process that was started in the background inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def interrupt_at_call(monkeypatch, owner, name, call_index, signal_count=1):
    original, calls = getattr(owner, name), []

    def call_with_interrupt(*arguments):
        calls.append(None)
        for _ in range(signal_count * (len(calls) == call_index)):
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(owner, name, call_with_interrupt)


def list_checkpoint_steps(output_directory):
    return sorted(int(path.name[5:14]) for path in output_directory.glob("*/checkpoints/step-*"))


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("method", ["update", "begin"])
def test_ctrl_c_saves_a_checkpoint_and_the_step_log(dialogues, tmp_path, monkeypatch, method, lag):
    options, output_directory = STEPS | {"train__lag": lag}, tmp_path / "interrupted"
    expected = train_here(dialogues, tmp_path / "whole", **options).results
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_call(patch, Learner, method, call_index=3)
        train_here(dialogues, output_directory, **options)

    completed_count = 3 if method == "update" else 2  # An update that has begun is completed.
    assert list_checkpoint_steps(output_directory) == [completed_count]
    assert len(raydialog.load_steps(output_directory)) == completed_count
    actual = train_here(dialogues, output_directory, **options).results
    assert untimed(actual.to_dict("records")) == untimed(expected.to_dict("records"))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_second_ctrl_c_never_saves_a_partial_update(dialogues, tmp_path, monkeypatch):
    interrupt_at_call(monkeypatch, Learner, "update", call_index=3, signal_count=2)
    with pytest.raises(KeyboardInterrupt):
        train_here(dialogues, tmp_path / "out", **STEPS)
    assert list_checkpoint_steps(tmp_path / "out") == []


def test_ctrl_c_during_an_evaluation_saves_the_steps_before_it(dialogues, tmp_path, monkeypatch):
    interrupt_at_call(monkeypatch, Scorer, "score", call_index=1)
    with pytest.raises(KeyboardInterrupt):
        train_here(dialogues, tmp_path / "out", **STEPS, loss__alpha=0)
    assert list_checkpoint_steps(tmp_path / "out") == [5]
