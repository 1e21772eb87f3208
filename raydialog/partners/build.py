"""From settings to partners that are ready to send to the samplers."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from raydialog import fingerprints
from raydialog.config.partners import PartnerSettings, TrainingPartnerSettings
from raydialog.data.corpus import Corpus
from raydialog.data.example import Message
from raydialog.endpoint.client import RefusalError
from raydialog.errors import InputError
from raydialog.partners.partner import FunctionPartner, Partner, raise_if_broken
from raydialog.partners.simulated import EndpointPartner, ModelPartner
from raydialog.partners.traveller import Traveller
from raydialog.rewards.function import probes
from raydialog.rewards.function.callables import Callables, LocalFunction
from raydialog.rewards.function.hosted import HostedFunction, find_user_code

Negotiator = Callable[[PartnerSettings], Partner]
"""Makes a negotiation partner, which has to be trained first."""
_PROBES = 16


@dataclass(frozen=True)
class Partners:
    """The partner that a policy is trained with, and those that it is only evaluated against."""

    training: Partner
    held_out: Mapping[str, Partner]

    @property
    def fingerprints(self) -> dict[str, str]:
        others = {f"partner {name}": each.fingerprint for name, each in self.held_out.items()}
        return {"partner": self.training.fingerprint, **others}


def build_partners(
    settings: TrainingPartnerSettings, corpus: Corpus, callables: Callables, negotiator: Negotiator
) -> Partners:
    training, *others = (
        _build(key, each, corpus, callables, negotiator) for key, each in settings.by_key().items()
    )
    return Partners(training, dict(zip(settings.held_out, others, strict=True)))


def _build(
    key: str, settings: PartnerSettings, corpus: Corpus, callables: Callables, make: Negotiator
) -> Partner:
    held_out_as = key.removeprefix("partner").removeprefix(".held_out.")
    name = " ".join(filter(None, [held_out_as, settings.function]))
    match settings.kind:
        case "negotiation":
            return make(settings)
        case "traveller":
            return Traveller()
        case "model":
            return ModelPartner(settings)
        case "endpoint":
            partner = EndpointPartner(name or settings.model or "", settings, key)
            try:
                _probe(partner, corpus, 1)
            except RefusalError:  # It may refuse only that conversation.
                _probe(partner, corpus, _PROBES)
            return partner
        case "function":
            code = find_user_code(settings.function or "", "partner")
            hosted = HostedFunction(f"partner {name}", code, settings.timeout)
            return _tried(FunctionPartner(hosted, corpus.columns), corpus)
        case "callable":
            if key not in callables:
                raise InputError(f"{key} is a callable: pass it from Python as {key}.function")
            label = f"partner {name or getattr(callables[key], '__name__', 'function')}"
            local = LocalFunction(label, callables[key], settings.timeout)
            return _tried(FunctionPartner(local, corpus.columns), corpus)


def _tried(partner: FunctionPartner, corpus: Corpus) -> FunctionPartner:
    """Try a function before anything is trained, and give it a fingerprint of its answers."""
    tried = copy.deepcopy(partner)  # So that the driver doesn't keep the process that this starts.
    before = tried.function.state()
    answers = probes.if_repeatable(partial(_probe, tried, corpus, _PROBES))
    contents = tried.function.fingerprint(before), corpus.columns_fingerprint
    partner.fingerprint = probes.fingerprint(contents, {0: answers}, {0: tried.function})
    return partner


def _probe(partner: Partner, corpus: Corpus, count: int) -> list[fingerprints.Answer]:
    """What it says to each of some logged replies, and then the reward that it gives each.

    Both are None for a reply that it fails on. Its error is raised if it fails on many or on all.
    """
    conversations = [
        replace(each, messages=[*each.messages, Message("assistant", each.reference or "Hello.")])
        for each in probes.examples_of(corpus, count)
    ]
    results = partner.answer(conversations, seed=0)
    errors = [result for result in results if isinstance(result, InputError)]
    if len(errors) == len(results):
        raise errors[0]
    raise_if_broken(errors, len(results))
    turns = [None if isinstance(result, InputError) else result for result in results]
    text_hashes = (
        fingerprints.of_texts(repr((turn.text, turn.done)))[:8] if turn else None for turn in turns
    )
    return [*text_hashes, *(turn.reward if turn else None for turn in turns)]
