"""The live view, drawn at many sizes and in a real pseudo-terminal."""

import io
import os
import pty
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from raydialog.analysis.results import TrialRecord
from raydialog.sweeps.state import TrialReport
from raydialog.sweeps.watching.live import LiveView, Trend
from tests.distributed.running import RAYDIALOG, write_config


def drawn(statuses, text="hello", partner=None, width=100, height=30, steps=None):
    """The view after each running trial has made eight steps, with the rewards 1 to 8."""
    state = SimpleNamespace(
        records={name: TrialRecord(name=name, status=status) for name, status in statuses.items()},
        schedules=dict.fromkeys(statuses, SimpleNamespace(last_step=1000)),
        settings=dict.fromkeys(statuses, SimpleNamespace(partner=partner)),
    )
    view = LiveView("name", SimpleNamespace(state=state, estimate=lambda: (0.259, 600)))
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": text}]
    sample = [{"messages": messages, "reward": reward} for reward in (0.5, None)]
    sample = [] if steps else sample
    steps = steps or [{"step": n, "reward": n, "kl": 0.25, "loss": 9} for n in range(1, 9)]
    for name, status in statuses.items():
        view.report(TrialReport(name, status, 8, [], steps=steps, sample=sample))
    console = Console(file=(out := io.StringIO()), width=width, height=height, soft_wrap=True)
    console.print(view)
    return out.getvalue()


def test_it_shows_progress_each_running_trial_and_a_sample():
    lines = drawn({"seed=0": "running", "seed=1": "failed", "seed=2": "waiting"}).splitlines()
    headline, *rest = (" ".join(line.split()) for line in lines if line.strip())
    assert headline.startswith("name ━") and headline.endswith("25% 0 s, about 10 min left")
    assert rest == [
        "1 running, 1 failed, 1 waiting",
        "trial step trend kl",
        "seed=0 8/1,000 reward 4.50 ▁▂▃▄▅▆▇█ 0.250",
        "Sampled at step 8 of seed=0",
        *("user hi", "0.5 hello", "no score hello"),
    ]


def test_a_trial_without_a_reward_shows_its_loss_and_no_score_statistics():
    steps = [{"step": n, "loss": n, "unscored/reward": 0.5, "min/reward": 0} for n in range(1, 9)]
    lines = drawn({"seed=0": "running"}, steps=steps).splitlines()
    rows = [" ".join(line.split()) for line in lines if line.strip()][1:]
    assert rows == ["trial step trend", "seed=0 8/1,000 loss 4.50 ▁▂▃▄▅▆▇█"]


def test_a_played_conversation_is_shown_turn_by_turn():
    said = drawn({"seed=0": "running"}, partner=True).split()
    assert said[-6:] == ["user", "hi", "assistant", "hello", "reward", "0.5"]


def test_a_reply_is_only_ever_text():
    assert "[red]:smile: \\x1b[2J" in drawn({"a": "running"}, "[red]:smile:\n\x1b[2J")


@given(st.integers(10, 200), st.integers(5, 60), st.integers(0, 40), st.text(), st.booleans())
def test_it_fits_any_terminal(width, height, trials, text, partner):
    statuses = {f"{'長' * number}seed={number}": "running" for number in range(trials)}
    lines = drawn(statuses, text * 30, partner, width, height).split("\n")
    assert len(lines) < height and max(map(cell_len, lines)) <= width


@given(st.integers(1, 2000))
def test_a_trend_has_the_means_of_equal_stretches(count):
    trend, values = Trend(), np.random.default_rng(count).normal(size=count)
    for value in values:
        trend.add(value)
    stretch = next(2**power for power in range(12) if count <= 48 * 2**power)
    expected = [values[start : start + stretch].mean() for start in range(0, count, stretch)]
    assert trend.means == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("terminal", ["xterm", "dumb"])
def test_only_a_terminal_that_can_redraw_gets_it(tmp_path, dialogues, terminal):
    ours, theirs = pty.openpty()
    command = [*RAYDIALOG, "train", write_config(tmp_path, dialogues), "actors.samplers=0"]
    environment, shown = os.environ | {"TERM": terminal, "COLUMNS": "100"}, b""
    process = subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=theirs
    )
    os.close(theirs)
    with suppress(OSError), os.fdopen(ours, "rb", 0) as screen:
        while more := screen.read(1 << 16):
            shown += more
    printed = process.communicate()[0]
    assert process.returncode == 0 and b"Best model" in printed and b"\x1b" not in printed
    assert shown.count(b"seed=0  epoch ") == 2
    assert (b"Sampled at step" in shown) == (b"\x1b" in shown) == (terminal == "xterm")
