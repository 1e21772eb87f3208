"""What an exception or a hang in a user's function costs."""

import subprocess
import sys
import threading
import time

import pytest

from raydialog import InputError
from raydialog.config.rewards import CallableSettings, FunctionSettings, SumSettings
from raydialog.rewards.build import build_reward
from raydialog.rewards.function.callables import LocalFunction
from raydialog.rewards.function.hosted import HostedFunction, find_user_code
from tests.tiny import asked

SLOW_IMPORT = """
import pathlib, time
with pathlib.Path(__file__).with_name("imports.txt").open("a") as file:
    file.write("import\\n")
time.sleep(0.5)

def score(contexts, references, responses):
    return [1 / len(response) for response in responses]
"""


def test_an_exception_on_one_reply_does_not_repeat_a_slow_import(corpus, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_IMPORT)
    reward = build_reward(FunctionSettings(function=f"{tmp_path}/slow.py:score"), corpus)
    (tmp_path / "imports.txt").unlink()
    scores = reward.score(*asked([["hi"]] * 32, ["one"] * 32, ["ab"] * 31 + [""]))
    assert scores.failed.tolist() == [False] * 31 + [True]
    assert scores.total[:31].tolist() == [0.5] * 31
    assert (tmp_path / "imports.txt").read_text() == "import\n"


def test_a_failed_import_is_retried_in_a_new_process(tmp_path):
    source = f"open({str(tmp_path / 'ready')!r}).close()\nscore = lambda: [1]"
    (tmp_path / "own.py").write_text(source)
    function = HostedFunction("reward own", find_user_code(f"{tmp_path}/own.py:score"), 30)
    with pytest.raises(InputError, match="raised FileNotFoundError"):
        function.call("call_reward", [])
    (tmp_path / "ready").touch()
    assert function.call("call_reward", []) == [1]


def test_a_reward_callable_times_out_and_its_loop_is_stopped(corpus):
    threads = []

    def score(contexts, references, responses):
        threads.append(threading.current_thread())
        deadline = time.monotonic() + 20
        while responses == ["hang"] and time.monotonic() < deadline:
            pass
        return [1] * len(responses)

    settings = SumSettings(parts={"mine": CallableSettings(timeout=0.5)})
    reward = build_reward(settings, corpus, {"mine": score}).rewards[0]
    with pytest.raises(InputError, match=r"reward mine gave no answer in 0\.5 s"):
        reward(*asked([["hi"]], ["one"], ["hang"]))
    threads[0].join(5)
    assert len(set(threads)) == 1 and not threads[0].is_alive()
    assert reward(*asked([["hi"]], ["one"], ["ok"])) == [1]


def test_sys_exit_in_a_callable_is_a_failure_and_not_a_timeout():
    with pytest.raises(InputError, match="reward mine raised SystemExit: 3"):
        LocalFunction("reward mine", lambda: sys.exit(3), 5).call("call_reward", [])


def test_a_blocked_callable_does_not_block_the_exit_of_the_process():
    script = (
        "import threading\n"
        "from raydialog.rewards.function.callables import LocalFunction\n"
        "LocalFunction('reward', lambda: threading.Event().wait(), 0.1).call('call_reward', [])"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert process.returncode == 1 and b"gave no answer in 0.1 s" in process.stderr
