"""Rewards in TRL's form, from a file and as callables."""

import asyncio
import pickle
import threading
from functools import partial

import numpy as np
import pytest

from raydialog.config.data import DataSettings
from raydialog.config.rewards import CallableSettings, FunctionSettings, SumSettings
from raydialog.data.prepare import prepare
from raydialog.errors import InputError
from raydialog.rewards.build import build_reward
from raydialog.sequences import Sequences
from tests.data.readers.test_cases import CASES


def corpus_of(case="prompt_only"):
    return prepare(DataSettings(path=str(CASES / f"{case}.jsonl")))


def built(*functions, case="prompt_only"):
    callables = {f"f{number}": function for number, function in enumerate(functions)}
    parts = dict.fromkeys(callables, CallableSettings())
    return build_reward(SumSettings(parts=parts), corpus_of(case), callables)


def scores(reward, case="prompt_only"):
    examples = corpus_of(case).train.examples([0, 1])
    replies = [examples[0].columns.get("answer", "yes"), "no"]
    return reward.score(examples, replies, Sequences.of([[7], [8, 9]]))


@pytest.mark.parametrize(
    ("signature", "body", "expected"),
    [
        (
            "def f(prompts, completions, answer, **kwargs)",
            "[c[0]['content'] == a for c, a in zip(completions, answer)]",
            [1, 0],
        ),
        ("async def f(answer, completions)", "[len(c) for c in completions]", [1, 1]),
        ("def f(completion_ids, **kwargs)", "[len(ids) for ids in completion_ids]", [1, 2]),
        ("def f(**kw)", "[kw['log_metric']('x', 1) or len(p) for p in kw['prompts']]", [1, 1]),
        ("def f(contexts, references, completions)", "[r is None for r in references]", [1, 1]),
    ],
)
@pytest.mark.parametrize("kind", ["file", "callable"])
def test_a_function_gets_what_its_parameters_ask_for(tmp_path, kind, signature, body, expected):
    (file := tmp_path / "own.py").write_text(f"{signature}:\n    return {body}\n")
    if kind == "file":
        reward = build_reward(FunctionSettings(function=f"{file}:f"), corpus_of())
    else:
        exec(file.read_text(), names := {})
        reward = built(names["f"])
    assert scores(pickle.loads(pickle.dumps(reward))).total.tolist() == expected


def test_a_prompt_that_was_a_string_gets_strings():
    seen = []

    def record(prompts, completions, completion, label):
        seen[:] = prompts[0][:3], completions, completion[0][:6], label
        return [0] * len(prompts)

    scores(built(record, case="kto_label"), "kto_label")
    assert seen == ["My ", ["yes", "no"], "Is the", [True, True]]


def test_a_part_that_does_not_apply_leaves_the_others_to_count():
    def only_first(value, completions):
        return [value] + [None] * (len(completions) - 1)

    found = scores(built(partial(only_first, 2), lambda completions: [None] * len(completions)))
    assert (found.total.tolist(), found.scored.tolist()) == ([2, 0], [True, False])
    found = scores(built(partial(only_first, 2), lambda completions: np.ones(len(completions))))
    assert (found.total.tolist(), found.scored.tolist()) == ([3, 1], [True, True])


def test_an_async_function_runs_where_a_loop_already_does():
    async def slow(completions):
        return await asyncio.gather(*(asyncio.sleep(0, 5) for _ in completions))

    async def notebook():
        return scores(built(slow)).total.tolist()

    assert asyncio.run(notebook()) == [5, 5]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, solution: [], r"needs 'solution', .*its other columns: answer\)"),
        (lambda completions: 1 / 0, r"f0 raised ZeroDivisionError: .*test_calling.py line"),
        (lambda completions: [float("nan")] * len(completions), "f0 returned nan"),
    ],
)
def test_a_function_that_cannot_work_is_refused_at_once(function, message):
    with pytest.raises(InputError, match=message):
        built(function)


def test_the_fingerprint_follows_code_and_values_but_not_a_counter():
    def make(words, calls=0):
        def reward(completions):
            nonlocal calls
            calls += 1
            return [sum(word in str(c) for word in words) for c in completions]

        return reward

    first, again = (built(make(["a"], calls)).fingerprint for calls in (0, 5))
    assert first == again != built(make(["b"])).fingerprint
    ones = built(lambda completions: [1] * len(completions))
    assert ones.fingerprint != built(lambda completions: [2] * len(completions)).fingerprint


def test_a_closure_that_cannot_travel_works_here_and_is_named_there():
    lock = threading.Lock()
    reward = built(lambda completions: [lock.locked()] * len(completions))
    assert scores(reward).total.tolist() == [0, 0]
    with pytest.raises(InputError, match=r"f0 can't be sent to Ray's actors .*actors.samplers=0"):
        pickle.dumps(reward)
