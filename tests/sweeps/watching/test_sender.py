"""Which records a tracker is sent, whatever news was lost on the way."""

import json
import tempfile

from hypothesis import given
from hypothesis import strategies as st

from raydialog.config.settings import Settings, TrainSettings
from raydialog.storage import Location, write_parquet
from raydialog.sweeps.watching.sender import Update, unsent
from raydialog.sweeps.watching.trackers import Record, RunInfo
from raydialog.training.schedule import Schedule
from raydialog.training.step_log import as_table

LAST = 14
SCHEDULE = Schedule(Settings(train=TrainSettings(max_steps=LAST, evaluate_every=5)), 1000)


def records(folder, status, evaluations, steps, sent=-1, **options):
    info = RunInfo("", "", "", "", {})
    update = Update(info, Location.of(folder), SCHEDULE, status, evaluations, steps, **options)
    return list(unsent(update, sent))


@given(
    st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), min_size=LAST, max_size=LAST)
)
def test_every_step_is_sent_once_with_its_evaluation(events):
    got, evaluations, unwritten, news = [], [{"step": 0, "nll": 0}], [], []

    def send(status="running"):
        got.extend(records(folder, status, evaluations, news, got[-1].step if got else -1))
        news.clear()

    with tempfile.TemporaryDirectory() as folder:
        for step, (is_lost, is_reported, is_saved) in enumerate(events, 1):
            unwritten.append(row := {"step": step, "loss": step})
            news[:] = [] if is_lost else [*news, row]
            is_evaluated = step in (5, 10, LAST)
            if is_saved or is_evaluated:
                file = Location.of(folder) / f"steps/after-{step - len(unwritten):09}.parquet"
                write_parquet(file, as_table(unwritten))
                unwritten = []
            if is_reported:
                send()
            if is_evaluated:
                evaluations.append({"step": step, "nll": -step})
        send("finished")
    assert got == [
        Record(
            n,
            ({"train/loss": n} if n else {}) | ({"eval/nll": -n} if n in (0, 5, 10, 14) else {}),
            [],
        )
        for n in range(LAST + 1)
    ]


def test_a_step_is_sent_before_it_is_in_a_checkpoint(tmp_path):
    steps = [{"step": step, "loss": 1} for step in range(1, 6)]
    # The fifth waits for its evaluation.
    assert [record.step for record in records(tmp_path, "running", [], steps)] == [1, 2, 3, 4]


def test_a_trial_that_recorded_no_steps_sends_its_evaluations_without_its_settings(tmp_path):
    rows = [{"step": 5, "seed": 1, "loss.alpha": 0.1, "nll": 2, "weights": "ab", "best": True}]
    assert records(tmp_path, "finished", rows, []) == [Record(5, {"eval/nll": 2}, [])]


def test_a_conversation_is_a_row_of_text(tmp_path):
    said = zip(["user", "assistant"] * 3, ["a", "b", "c", "d\udc80", "e"], strict=False)
    sample = {"messages": [{"role": role, "content": text} for role, text in said], "reward": 2}
    steps = [{"step": 1, "rollouts": json.dumps([sample])}]
    assert records(tmp_path, "running", [], steps) == [Record(1, {}, [])]
    (record,) = records(tmp_path, "running", [], steps, include_rollouts=True)
    assert record.samples == [["user: a\nassistant: b\nuser: c", "d\\udc80\nuser: e", 2]]


def test_the_unscored_fraction_is_sent_and_the_extreme_scores_are_not(tmp_path):
    rows = [{"step": 5, "reward": 2, "unscored/reward": 0.25, "min/reward": 0, "max/reward": 3}]
    expected = {"eval/reward": 2, "eval/unscored/reward": 0.25}
    assert records(tmp_path, "finished", rows, []) == [Record(5, expected, [])]
