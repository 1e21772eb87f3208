"""What trials need besides their settings: corpus, reward and starting weights, prepared once."""

import json
import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from raydialog import fingerprints
from raydialog.config.card import read_card
from raydialog.config.keys import flatten
from raydialog.config.partners import PartnerSettings
from raydialog.config.policies import PolicySettings
from raydialog.config.rewards import SumSettings, parts_of
from raydialog.config.section import Section, Trait, keys_with
from raydialog.config.settings import Settings
from raydialog.data.corpus import Corpus, Split
from raydialog.data.prepare import prepare
from raydialog.data.trained_on import TrainedOn
from raydialog.data.words import words
from raydialog.evaluation.metrics import Bigram, bigrams
from raydialog.other_process import OtherProcess
from raydialog.partners.build import Partners, build_partners
from raydialog.partners.negotiation.partner import NegotiationPartner
from raydialog.partners.partner import Partner
from raydialog.policies.families import Weights, family_of
from raydialog.policies.huggingface.sizes import ModelSize
from raydialog.policies.model_folder import ModelFolder
from raydialog.policies.placement import CPU, Placement
from raydialog.rewards.build import build_reward
from raydialog.rewards.function.callables import Callables
from raydialog.rewards.reward import WeightedRewards
from raydialog.rewards.vectors.table import source_fingerprint, word_vectors
from raydialog.sequences import Integers
from raydialog.storage import Location

if TYPE_CHECKING:
    from raydialog.policies.policy import Policy

STARTS = "starts"
"""The folder in which a sweep keeps copies of its starting models."""


@dataclass(frozen=True, eq=False)
class Start:
    """What a policy has before its first step, besides its random weights."""

    weights: Weights
    """By parameter name. NaN leaves an entry at its random value."""
    fingerprint: str
    trained: bool
    """Whether it has learned anything yet, and so is worth evaluating."""
    trained_on: TrainedOn | None = None
    """The conversations that a saved model has learned from, as far as it has a record."""
    knows_its_training: bool = True
    size: ModelSize | None = None
    """A pretrained model's."""
    copy: Location | None = None
    """Where the sweep keeps a saved model, which every node can read."""


@dataclass(frozen=True, eq=False)
class Task:
    """The corpus, reward and starting weights that a trial works with. Trials may share one."""

    corpus: Corpus
    reward: WeightedRewards
    start: Start
    seen_bigrams: frozenset[Bigram]
    """The bigrams of the training references, for the `unseen_bigrams` metric."""
    partners: Partners | None = None
    checks: WeightedRewards | None = None

    @property
    def reward_names(self) -> tuple[str, ...]:
        """The parts of the reward, of which a partner's own rewards are the last."""
        is_rewarding = self.partners is not None and self.partners.training.gives_rewards
        return self.reward.names + ("partner",) * is_rewarding

    def starting_policy(self, settings: Settings, placement: Placement = CPU) -> "Policy":
        shape, copy = settings.policy, self.start.copy
        if copy and shape.model and copy.exists():
            shape = read_card(copy).policy
        policy = family_of(shape).build(self.corpus.tokenizer, settings.seed, placement)
        policy.load_weights(self.start.weights)
        return policy

    @cached_property
    def trained_on(self) -> TrainedOn:
        """What a trial's models will have learned from, their start's conversations included."""
        earlier = self.start.trained_on
        return self.corpus.trained_on if earlier is None else self.corpus.trained_on | earlier

    @cached_property
    def test_pairs(self) -> Integers:
        """The pairs of the test split that really are held out."""
        return np.flatnonzero(~self.trained_on.covers(self.corpus.test))

    @cached_property
    def _held_out(self) -> tuple[str, str]:
        """Fingerprints of the held-out pairs, as text and as the tokens of their references."""
        splits = self.corpus.valid.arrays, self.corpus.test.arrays
        texts = (array.data for split in splits for array in (split.text, split.replies))
        tokens = (split.references.data for split in splits)
        return fingerprints.of_parts([*texts, self.test_pairs.data]), fingerprints.of_parts(tokens)

    def scales(self, settings: Settings) -> dict[str, str]:
        """Fingerprints of what the metrics depend on, besides the model that is measured."""
        described = _described(settings.reward) + (
            _described(settings.partner) if settings.partner else []
        )
        # Formats 1 and 2 had one limit for both splits, and their fingerprints must stay valid.
        pair_limits = dict.fromkeys([settings.train.evaluate_pairs, settings.train.test_pairs])
        scales = {
            "data": (self._held_out[0], *pair_limits),
            "tokens": self._held_out[1],
            "reward": (described, self.reward.fingerprint),
            "sampling": settings.sampling.model_dump(),
            "checks": _described(SumSettings.model_construct(parts=settings.checks)),
        }
        return {
            name: fingerprints.of_parts([repr(value).encode()])[:12]
            for name, value in scales.items()
        }

    @property
    def fingerprints(self) -> Mapping[str, str]:
        return {
            "data": self.corpus.fingerprint,
            "reward": self.reward.fingerprint,
            "starting model": self.start.fingerprint,
            **(self.partners.fingerprints if self.partners else {}),
            **({"check": self.checks.fingerprint} if self.checks else {}),
        }


def _described(section: Section) -> list[tuple[str, Any]]:
    """The settings of a section that decide its scores."""
    free = keys_with(Trait.RESUMABLE, section)
    return [item for item in flatten(section.model_dump()) if item[0] not in free]


def reference_bigrams(split: Split) -> frozenset[Bigram]:
    return frozenset(bigrams(map(words, split.references(np.arange(len(split))))))


def task_key(settings: Settings) -> str:
    """Text that is the same for settings that can share a task."""
    start, reward = family_of(settings.policy).start_key, settings.reward.model_dump_json()
    return json.dumps(
        [_corpus_key(settings), start, reward, _partner_key(settings), _checks_key(settings)]
    )


class Tasks:
    """Prepares each corpus, reward and start once, however many trials use it."""

    def __init__(
        self,
        callables: Callables | None = None,
        today: datetime | None = None,
        out: Location | None = None,
        other: OtherProcess | None = None,
    ) -> None:
        """`callables` are the rewards from Python. Chat templates take `today` for the date.

        A driver that won't train gives an `other` process, to be spared torch and transformers.
        """
        self.by_key: dict[str, Task] = {}
        self._callables, self._today = callables, today or datetime.now()
        self._out, self._other = out, other
        self._prepared: dict[tuple[str, ...], Any] = {}

    def of(self, settings: Settings) -> Task:
        saved, data, corpus = self.saved(settings), _corpus_key(settings), self.corpus(settings)
        asked = settings.reward
        building = partial(build_reward, asked, corpus, self._callables, self._out)
        reward = self._once(building, "reward", data, asked.model_dump_json())
        seen = self._once(lambda: reference_bigrams(corpus.train), "bigrams", data)
        start_key = family_of(settings.policy).start_key
        starting = partial(_start, settings.policy, corpus, saved, self._out, self._call(settings))
        start = self._once(starting, "start", data, start_key)
        partners = checks = None
        if settings.checks:
            checks = self._once(
                partial(self._checks, settings, corpus), "checks", data, _checks_key(settings)
            )
        if settings.partner:
            partners = self._once(
                partial(self._partners, settings, corpus), "partners", data, _partner_key(settings)
            )
            if settings.partner.starts_policy:
                first = partners.training
                assert isinstance(first, NegotiationPartner)
                start = Start(first.weights, first.fingerprint, trained=True)
        return self.by_key.setdefault(
            task_key(settings), Task(corpus, reward, start, seen, partners, checks)
        )

    def corpus(self, settings: Settings) -> Corpus:
        def make() -> Corpus:
            return self._call(settings)(_corpus, settings, self.saved(settings), self._today)

        return self._once(make, "corpus", _corpus_key(settings))

    def saved(self, settings: Settings) -> ModelFolder | None:
        """The model that `train.start_from` names."""
        folder = settings.train.start_source
        return self._once(lambda: ModelFolder.read(folder), "saved", folder) if folder else None

    def _call(self, settings: Settings) -> Callable[..., Any]:
        """How to call what needs transformers: here, if it would be imported here anyway."""
        rewards = [*parts_of(settings.reward).values(), *settings.checks.values()]
        has_model_partner = settings.partner and settings.partner.kind == "model"
        has_models = has_model_partner or any(each.runs_a_model for each in rewards)
        is_needed = has_models or "torch" in sys.modules
        is_spared = settings.policy.model and not is_needed
        return self._other.call if self._other and is_spared else operator.call

    def _checks(self, settings: Settings, corpus: Corpus) -> WeightedRewards:
        given = self._callables or {}
        own = {name: given[key] for name in settings.checks if (key := f"checks.{name}") in given}
        return build_reward(SumSettings(parts=settings.checks), corpus, own, self._out)

    def _partners(self, settings: Settings, corpus: Corpus) -> Partners:
        def negotiator(partner: PartnerSettings) -> Partner:
            from raydialog.training import negotiators  # It needs torch, unlike other partners.

            return negotiators.negotiator(settings, corpus, partner)

        assert settings.partner
        return build_partners(settings.partner, corpus, self._callables or {}, negotiator)

    def _once[T](self, make: Callable[[], T], *key: str) -> T:
        if key not in self._prepared:
            self._prepared[key] = make()
        return self._prepared[key]


def _corpus_key(settings: Settings) -> str:
    model = settings.train.start_from or settings.policy.model
    return f"{settings.data.model_dump_json()} {model} {getattr(settings.policy, 'template', '')}"


def _checks_key(settings: Settings) -> str:
    return settings.model_dump_json(include={"checks"})


def _partner_key(settings: Settings) -> str:
    """A negotiation partner has the policy's shape."""
    return settings.model_dump_json(include={"partner", "policy"}) if settings.partner else ""


def _corpus(settings: Settings, saved: ModelFolder | None, today: datetime) -> Corpus:
    tokenizer = saved.tokenizer() if saved else family_of(settings.policy).tokenizer()
    if tokenizer is None:
        return prepare(settings.data)
    tokenizer = tokenizer.on_day(today)
    corpus = prepare(tokenizer.within_window(settings.data), tokenizer)
    # These need the template, and are remembered.
    _ = corpus.fingerprint, [split.cut_prompts for split in corpus.splits]
    return corpus


def _start(
    policy: PolicySettings,
    corpus: Corpus,
    saved: ModelFolder | None,
    out: Location | None,
    call: Callable[..., Any],
) -> Start:
    size = call(family_of(policy).size, corpus.tokenizer)
    if saved:
        history = saved.trained_on(), saved.card.knows_its_training
        copy = out and out / STARTS / saved.fingerprint
        return Start(saved.weights(), saved.fingerprint, True, *history, size, copy)
    source = policy.vectors
    vectors = word_vectors(source, corpus.tokenizer.tokens()) if source else None
    weights, fingerprint = family_of(policy).first_weights(corpus, vectors)
    fingerprint = source_fingerprint(source) if source else fingerprint
    return Start(weights, fingerprint, bool(policy.model), size=size)
