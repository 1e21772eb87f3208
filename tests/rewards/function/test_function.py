import os
import pickle
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from raydialog.errors import InputError
from raydialog.rewards.function import hosted
from raydialog.rewards.function.calling import UserReward
from raydialog.rewards.function.hosted import HostedFunction, find_user_code
from tests.tiny import asked

EXAMPLES = asked([["hi", "yes ?"], ["ok"]], ["one", "three"], ["naïve\nreply", ""])


def reward_of(name, code, timeout):
    return UserReward(HostedFunction(f"reward {name}", code, timeout), ())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path / "mine")
    return tmp_path / "mine"


@pytest.fixture
def reward(folder):
    def make(body, top="", spec="own.py:score", timeout=30):
        text = f"{top}\ndef score(contexts, references, responses):\n    {body}\n"
        (folder / "own.py").write_text(text, encoding="utf-8-sig")
        return reward_of(spec, find_user_code(spec), timeout)

    return make


@pytest.mark.parametrize("spec", ["own.py:score", "own:score"])
def test_the_code_and_its_local_imports_travel_without_the_files(reward, folder, spec, monkeypatch):
    (folder / "tools").mkdir()
    (folder / "tools/__init__.py").write_text("")
    (folder / "tools/size.py").write_text("def size(*parts): return sum(map(len, parts))")
    body = "return list(map(size, contexts, references, responses))"
    sent = pickle.dumps(reward(body, "import json\nfrom tools.size import size", spec))
    monkeypatch.chdir(folder.parent)
    shutil.rmtree(folder)
    assert pickle.loads(sent)(*EXAMPLES) == [2 + 3 + 11, 1 + 5 + 0]


def test_the_fingerprint_follows_the_file_and_its_local_imports(reward, folder):
    seen = set()
    for body, helper in ("return 1", "x = 1"), ("return 2", "x = 1"), ("return 2", "x = 2"):
        (folder / "helper.py").write_text(helper)
        reward(body, "import helper")
        seen.add(find_user_code("own.py:score").fingerprint)
    assert len(seen) == 3


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


SCORE = "\ndef score(*_): return [W, 0]\n"
EITHER_WAY = "try: from . import {0}\nexcept ImportError: import {0}\nW = {0}.W"
LAYOUTS = {
    "namespace package": {"own.py": "from lib.deep.w import W" + SCORE, "lib/deep/w.py": "W = 7"},
    "data folder named like an installed package": {
        "own.py": "import yaml\nW = yaml.safe_load('7')" + SCORE,
        "yaml/rows.txt": "",
    },
    "import inside a function": {
        "own.py": "def score(*_):\n from lib import w\n return [w.W, 0]",
        "lib/w.py": "W = 7",
    },
    "relative imports": {
        "own.py": "from lib.deep.a import W" + SCORE,
        "lib/deep/a.py": "from . import b\nW = b.W",
        "lib/deep/b.py": "from ..w import W",
        "lib/w.py": "W = 7",
    },
    "relative import named like an installed module": {
        "own.py": "import json\nfrom lib import W" + SCORE,
        "lib/__init__.py": "from .json import W",
        "lib/json.py": "W = 7",
    },
    "relative import that may fail": {
        "own.py": EITHER_WAY.format("helper") + SCORE,
        "helper.py": EITHER_WAY.format("w"),
        "w.py": "W = 7",
    },
    "star import of modules": {
        "own.py": "from lib import *\nW = w.W" + SCORE,
        "lib/__init__.py": "__all__ = ['w']",
        "lib/w.py": "W = 7",
    },
    "broken file that is never imported": {
        "own.py": "W = 7\ndef unused(): from lib import broken" + SCORE,
        "lib/__init__.py": "",
        "lib/broken.py": "def (",
    },
}


@pytest.mark.parametrize("spec", ["own.py:score", "own:score"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_python_can_import_works_here_and_on_another_node(folder, layout, spec, monkeypatch):
    write(folder, LAYOUTS[layout])
    here = reward_of(spec, find_user_code(spec), 30)
    assert here(*EXAMPLES) == [7, 0]
    monkeypatch.chdir(folder.parent)
    shutil.rmtree(folder)
    assert pickle.loads(pickle.dumps(here))(*EXAMPLES) == [7, 0]


def test_a_module_of_a_namespace_package_is_run_and_fingerprinted(folder):
    write(folder, {"lib/own.py": "from .w import W" + SCORE, "lib/w.py": "W = 7"})
    code = find_user_code("lib.own:score")
    assert reward_of("own", code, 30)(*EXAMPLES) == [7, 0]
    write(folder, {"lib/w.py": "W = 8"})
    assert find_user_code("lib.own:score").fingerprint != code.fingerprint


@pytest.mark.parametrize(
    ("layout", "spec", "stored"),
    [
        ("star import of modules", "own.py:score", "d44a64b772144760"),
        ("relative import named like an installed module", "own:score", "6e39158f01659732"),
    ],
)
def test_the_fingerprint_is_the_one_in_stored_sweeps(folder, layout, spec, stored):
    write(folder, LAYOUTS[layout])
    assert find_user_code(spec).fingerprint == stored


def test_an_installed_module_is_imported_by_name():
    with pytest.raises(InputError, match=r"raised TypeError: dumps\(\) takes 1 positional"):
        reward_of("json:dumps", find_user_code("json:dumps"), 30)(*EXAMPLES)


def test_the_function_may_print_and_read_files_beside_it(reward, folder):
    (folder / "bonus.txt").write_text("4")
    top = "import pathlib\nbonus = int(pathlib.Path(__file__).with_name('bonus.txt').read_text())"
    assert reward("print('hello'); return [bonus, 0]", top)(*EXAMPLES) == [4, 0]


@pytest.mark.parametrize(
    "value", ["np.array([1, 0])", "[np.float32(1), 0]", "(True, False)", "(n for n in [1, 0])"]
)
def test_any_sequence_of_numbers_will_do(reward, value):
    assert reward(f"return {value}", "import numpy as np")(*EXAMPLES) == [1, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", r"raised ZeroDivisionError: division by zero \(own.py line 3\)"),
        (r"raise ValueError('\x1b[2J')", r"raised ValueError: \\x1b\[2J"),
        ("raise SystemExit(3)", "raised SystemExit"),
        ("import os; os._exit(3)", "ended its process, with status 3"),
        ("return [1, float('nan')]", "returned nan for the response ''"),
        ("return [1e39, 1]", "returned 1e.39"),
        ("return None", "returned None"),
        ("return [1, None]", r"returned None for the response"),
        ("return ['1', '2']", "not one number for each response"),
        ("return [[1], [2, 3]]", "not one number for each response"),
        ("return {1, 2}", "not one number for each response"),
        ("return 0.5", "not one number for each response"),
        ("return [1]", "returned 1 scores for 2 responses"),
    ],
)
def test_a_bad_answer_names_the_reward(reward, body, message):
    with pytest.raises(InputError, match=f"^reward own.py:score .*{message}"):
        reward(body)(*EXAMPLES)


def test_a_hang_that_holds_the_interpreter_is_ended_from_any_thread(reward):
    before = set(psutil.Process().children())
    body = "return [sum(range(10**15)) if r == '' else 1 for r in responses]"
    hangs = reward(body, timeout=1)
    with ThreadPoolExecutor() as pool, pytest.raises(InputError, match="no answer in 1 s"):
        pool.submit(hangs, *EXAMPLES).result()
    assert set(psutil.Process().children()) <= before
    assert hangs(*asked([[]], ["a"], ["b"])) == [1]


POOLED = """
from __future__ import annotations
import dataclasses, multiprocessing
from concurrent.futures import ProcessPoolExecutor

@dataclasses.dataclass
class Reply:
    text: str

def size(reply):
    return len(reply.text)

def score(contexts, references, responses):
    with ProcessPoolExecutor(1, multiprocessing.get_context({method!r})) as pool:
        return list(pool.map(size, map(Reply, responses)))
"""


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("own.py", "fork"),
        ("own.py", "spawn"),
        ("my-own.py", "forkserver"),
        ("json.py", "fork"),
        ("own.v2.py", "fork"),
    ],
)
def test_a_pool_can_use_the_functions_and_dataclasses_of_the_file(folder, name, method):
    write(folder, {name: POOLED.format(method=method)})
    pooled = reward_of(name, find_user_code(f"{name}:score"), 30)
    assert pooled(*EXAMPLES) == [11, 0]
    assert list(folder.iterdir()) == [folder / name]


PARENT = """
import os, subprocess, sys
from concurrent.futures import ProcessPoolExecutor

pool = ProcessPoolExecutor(1)

def score(contexts, references, responses):
    worker = pool.submit(os.getpid).result()
    sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print(os.getpid(), worker, sleeper.pid)
    return [eval(responses[0])]
"""
# As in training, the call is made from a thread that Ctrl-C doesn't interrupt.
SCORER = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from raydialog.data.example import Example
from raydialog.rewards.function.hosted import find_user_code
from tests.rewards.function.test_function import reward_of

_, action, timeout, linger = sys.argv
reward = reward_of("own", find_user_code("own.py:score"), float(timeout))
with ThreadPoolExecutor(1) as thread:
    thread.submit(reward, [Example([], "")], [action]).result()
if int(linger):
    print("idle", flush=True)
    time.sleep(600)
"""
HANG = "sum(range(10**15))"


@pytest.mark.parametrize(
    ("action", "timeout", "kill", "said"),
    [
        pytest.param("1", 600, None, "", id="normal end"),
        pytest.param("1 / 0", 600, None, "raised ZeroDivisionError", id="error"),
        pytest.param("os._exit(3)", 600, None, "with status 3", id="crash"),
        pytest.param(HANG, 3, None, "no answer in 3 s", id="timeout"),
        pytest.param(HANG, 600, (os.killpg, signal.SIGINT), "KeyboardInterrupt", id="ctrl-c"),
        pytest.param(HANG, 600, (os.kill, signal.SIGKILL), "", id="killed in a call"),
        pytest.param(HANG, 600, (os.killpg, signal.SIGKILL), "", id="group killed"),
        pytest.param("1", 600, (os.kill, signal.SIGKILL), "", id="killed between calls"),
    ],
)
def test_the_processes_that_a_reward_starts_end_with_it(folder, action, timeout, kill, said):
    write(folder, {"own.py": PARENT})
    linger = bool(kill) and action != HANG
    scorer = subprocess.Popen(
        [sys.executable, "-c", SCORER, action, str(timeout), str(int(linger))],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # Tests that run in the background of a shell would otherwise ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    started = [scorer.pid, *map(int, scorer.stdout.readline().split())]
    assert len(started) == 4
    if linger:
        assert scorer.stdout.readline() == "idle\n"
    if kill:
        send, number = kill
        send(scorer.pid, number)
    try:
        # Each of those processes holds the pipe, so its end shows that all have gone.
        assert said in scorer.communicate(timeout=30)[0]
    except subprocess.TimeoutExpired:
        for pid in started:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        raise


def test_a_hang_on_import_is_ended(reward, monkeypatch):
    monkeypatch.setattr(hosted, "MIN_IMPORT_SECONDS", 0.2)
    with pytest.raises(InputError, match="no answer"):
        reward("pass", "import time; time.sleep(60)", timeout=0.2)(*EXAMPLES)


@pytest.mark.parametrize(
    ("spec", "top", "message"),
    [
        ("own.py", "", "expected file.py:function"),
        ("gone.py:score", "", "No such file"),
        ("~nobody-here/own.py:score", "", "No such file"),
        ("own.py:score", "from . import w", "relative import with no known parent package"),
        ("gone:score", "", "No module named 'gone'"),
        ("own.py:other", "", "has no function other"),
        ("own.py:score", "def (", "line 1"),
        ("own.py:score", "import gone", "No module named 'gone'"),
    ],
)
def test_code_that_cannot_be_loaded_is_named(reward, spec, top, message):
    with pytest.raises(InputError, match=f"^reward {spec}.*{message}"):
        reward("pass", top, spec)(*EXAMPLES)
