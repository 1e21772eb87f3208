"""Which edits of a Python callable change its fingerprint, although no probe score changes."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import raydialog
from raydialog import InputError, fingerprints
from raydialog.config.rewards import CallableSettings, SumSettings
from raydialog.rewards.build import build_reward
from raydialog.rewards.function import snapshots
from raydialog.storage import Location
from tests.partners.test_partners import partner_of
from tests.test_api import ROWS, SMALL
from tests.tiny import asked

PREAMBLE = """
import collections, dataclasses, enum, functools, re, threading, types
import numpy as np
def score(completions, word):
    return [len(str(c)) + (word in str(c)) for c in completions]
"""
# Each defines `reward`, in which WORD stands for a word that no probe contains.
EDITABLE_SOURCES = {
    "constant": "reward = lambda completions: score(completions, 'WORD')",
    "global": "word = 'WORD'\nreward = lambda completions: score(completions, word)",
    "closure": "reward = (lambda word: lambda completions: score(completions, word))('WORD')",
    "default": "reward = lambda completions, word='WORD': score(completions, word)",
    "keyword default": "reward = lambda completions, *, word='WORD': score(completions, word)",
    "partial": "reward = functools.partial(score, word='WORD')",
    "bound pattern method": """
        search = re.compile('WORD').search
        reward = lambda completions: [len(c) + bool(search(str(c))) for c in completions]
    """,
    "array": """
        words = np.array(['WORD'])
        reward = lambda completions: score(completions, str(words[0]))
    """,
    "dataclass": """
        config = dataclasses.make_dataclass('Config', ['word'], slots=True)('WORD')
        reward = lambda completions: score(completions, config.word)
    """,
    "namespace": """
        config = types.SimpleNamespace(word='WORD', lock=threading.Lock())
        reward = lambda completions: score(completions, config.word)
    """,
    "enum": """
        Word = enum.Enum('Word', {'RARE': 'WORD'}, module='user_script')
        reward = lambda completions: score(completions, Word.RARE.value)
    """,
    "dictionary of functions": """
        rules = {index: lambda: 'WORD' for index in range(40)}
        reward = lambda completions: score(completions, rules[39]())
    """,
    "cached helper": """
        get_word = functools.cache(lambda: 'WORD')
        reward = lambda completions: score(completions, get_word())
    """,
    "inherited method": """
        class Base:
            def get_word(self): return 'WORD'
        class Scorer(Base):
            def run(self, completions): return score(completions, self.get_word())
        reward = Scorer().run
    """,
    "attribute beside a counter": """
        class Scorer:
            word, call_count = 'WORD', 0
            def __call__(self, completions):
                self.call_count += 1
                return score(completions, self.word)
        reward = Scorer()
    """,
    "item beside a counter": """
        state = {'word': 'WORD', 'call_count': 0}
        def reward(completions):
            state['call_count'] += 1
            return score(completions, state['word'])
    """,
    "beside an array of counters": """
        counts, vectors = np.zeros(2), {'a b': np.ones(3)}
        def reward(completions):
            counts[0] += vectors['a b'][0]
            return score(completions, 'WORD')
    """,
    "beside a cache": """
        cache = {}
        def reward(completions):
            return [cache.setdefault(str(c), score([c], 'WORD')[0]) for c in completions]
    """,
    "beside state that no probe changes": """
        hits, counts, total = [], collections.Counter(), 0
        def reward(completions):
            global total
            if 'trigger' in str(completions):
                hits.append(1); counts[len(hits)] += 1; total += 1
            return score(completions, 'WORD')
    """,
    "beside a lazily loaded object": """
        model = None
        def reward(completions):
            global model
            model = model or types.SimpleNamespace(identity=id(completions))
            return score(completions, 'WORD')
    """,
}


def define_reward(source, word="castle", prefix=""):
    namespace = {"__name__": "user_script"}
    exec(prefix + PREAMBLE + textwrap.dedent(source).replace("WORD", word), namespace)
    return namespace["reward"]


@pytest.fixture
def build(corpus, tmp_path):
    def build_from(function):
        settings = SumSettings(parts={"mine": CallableSettings()})
        return build_reward(settings, corpus, {"mine": function}, Location.of(tmp_path))

    snapshots._mutable_paths.clear()
    return build_from


@pytest.mark.parametrize("name", EDITABLE_SOURCES)
def test_an_edit_that_no_probe_detects_does_not_match(build, name):
    source = EDITABLE_SOURCES[name]
    stored, new = (build(define_reward(source, w)).fingerprint for w in ("castle", "volcano"))
    assert not fingerprints.matches(stored, new)
    assert fingerprints.matches(stored, new, fingerprints.get_edit_token(stored))


@pytest.mark.parametrize("name", EDITABLE_SOURCES)
def test_an_unedited_function_matches_after_training_and_after_a_restart(build, name):
    reward = build(function := define_reward(EDITABLE_SOURCES[name]))
    stored = reward.fingerprint
    for reply in ("trigger", "trigger again"):
        reward.score(*asked([["hi"]], ["one"], [reply]))
        new = (reward := build(function)).fingerprint
        assert fingerprints.matches(stored, new), fingerprints.how_changed(stored, new)
        stored = fingerprints.carry_over(stored, new)
    snapshots._mutable_paths.clear()
    new = build(define_reward(EDITABLE_SOURCES[name], prefix="# A comment.\n\n")).fingerprint
    assert fingerprints.matches(stored, new), fingerprints.how_changed(stored, new)


def test_an_edit_between_runs_is_not_taken_for_mutable_state(build):
    config = SimpleNamespace(bonuses={"a castle": 1})

    def reward(completions):
        return [len(c) + config.bonuses.get(str(c), 0) for c in completions]

    stored = build(reward).fingerprint
    config.bonuses["a castle"] = 100
    new = build(reward).fingerprint
    assert not fingerprints.matches(stored, new)
    assert "config.bonuses was edited in reward mine" in fingerprints.how_changed(stored, new)


def test_an_edited_partner_does_not_match(dialogues):
    def get_fingerprint(word):
        def partner(messages):
            return "w2" if word in messages[-1]["content"] else "w1"

        return partner_of(dialogues, {"partner": partner}, kind="callable").fingerprint

    assert fingerprints.matches(get_fingerprint("castle"), get_fingerprint("castle"))
    assert not fingerprints.matches(get_fingerprint("castle"), get_fingerprint("volcano"))


def test_hashes_are_the_same_in_another_process_and_cover_local_modules(tmp_path):
    (tmp_path / "main.py").write_text(
        "import helper\n"
        "from raydialog.rewards.function.snapshots import MutationTracker\n"
        "WORDS = {'a', 'b', 'c', 'd'}\n"
        "def reward(completions):\n"
        "    return [helper.get_bonus() * (c in WORDS or c in {'e', 'f'}) for c in completions]\n"
        "print(MutationTracker(reward).take_snapshot('reward'))\n"
    )
    outputs = []
    for seed, bonus in enumerate([1, 1, 100]):
        (tmp_path / "helper.py").write_text(f"BONUS = {bonus}\ndef get_bonus(): return BONUS")
        command = [sys.executable, "-B", tmp_path / "main.py"]
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        outputs.append(subprocess.check_output(command, env=environment))
    assert outputs[0] == outputs[1] != outputs[2]


def test_a_format_2_fingerprint_resumes_only_unedited_or_accepted(build):
    source = EDITABLE_SOURCES["closure"]
    current = fingerprints.Fingerprint.parse(build(define_reward(source)).fingerprint)
    stored = f"{current.content_hash}/{current.probed_hash} {list(current.probe_results)}"
    assert fingerprints.matches(stored, build(define_reward(source)).fingerprint)
    edited = build(define_reward(source, "volcano")).fingerprint
    assert not fingerprints.matches(stored, edited)
    assert fingerprints.matches(stored, edited, fingerprints.get_edit_token(stored))


def test_a_finished_run_does_not_answer_for_an_edited_closure(tmp_path):
    def train(word):
        reward = define_reward(EDITABLE_SOURCES["closure"], word)
        return raydialog.train(SMALL, {"train.max_steps": 1}, tmp_path, data=ROWS, rewards=reward)

    assert train("castle").results.equals(train("castle").results)
    with pytest.raises(InputError, match=r"whose reward has changed.*word was edited"):
        train("volcano")
