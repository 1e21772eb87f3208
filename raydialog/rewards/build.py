"""From settings to a reward that is ready to send to the scorers."""

import copy
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

from raydialog import fingerprints
from raydialog.config import rewards as kinds
from raydialog.data.corpus import Corpus
from raydialog.data.words import words
from raydialog.errors import InputError
from raydialog.rewards import lexical
from raydialog.rewards.function import probes
from raydialog.rewards.function.callables import Callables, LocalFunction
from raydialog.rewards.function.calling import UserReward
from raydialog.rewards.function.hosted import HostedFunction, find_user_code
from raydialog.rewards.judge import ANSWERS, JudgeReward
from raydialog.rewards.models.encoders import open_encoder
from raydialog.rewards.models.reward_model import RewardModelReward
from raydialog.rewards.models.scoring import ClassifierReward, ContextualReward
from raydialog.rewards.reward import Reward, WeightedRewards
from raydialog.rewards.vectors.semantic import SemanticReward
from raydialog.rewards.vectors.table import source_fingerprint, word_vectors
from raydialog.storage import Location, user_path

MAX_WORDS = 50_000
CHECKED_PAIRS = 3


def build_reward(
    settings: kinds.RewardSettings,
    corpus: Corpus,
    callables: Callables | None = None,
    out: Location | None = None,
) -> WeightedRewards:
    """Check and prepare everything, so that scorers need neither the corpus nor any file.

    `out` is the folder of its sweep, which keeps a judge's answers. Only a sweep is resumed,
    so only for one are a user's functions probed.
    """
    answers = out and out / ANSWERS
    parts = kinds.parts_of(settings)
    built = [_build(name, part, corpus, callables or {}, answers) for name, part in parts.items()]
    rewards, contents = tuple(each[0] for each in built), [each[1] for each in built]
    weights = tuple(part.weight for part in parts.values())
    # Tried on a copy, so that the driver doesn't keep the models and processes that this starts.
    tried = copy.deepcopy(rewards)
    users = {n: each for n, each in enumerate(tried) if isinstance(each, UserReward)}
    named = {n: each.parameters["names"] for n, each in users.items() if each.parameters}
    columns = frozenset(chain.from_iterable(named.values())) if named else None
    readers = (n for n, part in enumerate(parts.values()) if part.kind in ("judge", "reward_model"))
    reward = WeightedRewards(
        tuple(parts), weights, rewards, "", columns, frozenset([*named, *readers])
    )
    skipped_names = frozenset(name for name, part in parts.items() if part.on_error == "skip")
    reward = replace(reward, skipped_on_error=skipped_names)
    states = {n: each.function.state() for n, each in users.items()}
    _try(replace(reward, rewards=tried), corpus)
    alone = replace(reward, rewards=tried, weights=(1.0,) * len(tried)).only
    scores = {n: probes.scores_of(alone([n]), corpus) for n in users if out}
    for n, each in users.items():
        contents[n] = each.function.fingerprint(states[n])
    contents += [corpus.columns_fingerprint] * bool(named)
    functions = {index: user_reward.function for index, user_reward in users.items()}
    return replace(reward, fingerprint=probes.fingerprint(contents, scores, functions))


def _try(reward: WeightedRewards, corpus: Corpus) -> None:
    """Score a few replies, so that a reward that can't work fails before anything is trained."""
    examples = corpus.train.examples(np.arange(min(CHECKED_PAIRS, len(corpus.train))))
    replies = [each.reference or each.messages[-1].content[:200] for each in reversed(examples)]
    tokens = corpus.tokenizer.encode_responses(replies, corpus.max_response)
    reward.score(examples, replies, tokens, most_missing=1 / CHECKED_PAIRS)


def _build(
    name: str,
    part: kinds.PartSettings,
    corpus: Corpus,
    callables: Callables,
    answers: Location | None,
) -> tuple[Reward, str]:
    """The reward, and a fingerprint of whatever it read."""
    if part.needs_reference and not corpus.train.has_references:
        raise InputError(
            f"the reward {name} needs a reference, and {corpus.name} has only prompts; choose one "
            "that doesn't, such as reward.kind=function, or name the replies' column with "
            "data.columns.response"
        )
    match part:
        case kinds.SemanticSettings():
            counts = dict(islice(corpus.word_counts().items(), MAX_WORDS))
            vectors = word_vectors(part.vectors, list(counts), list(counts.values()))
            return SemanticReward(counts, vectors), source_fingerprint(part.vectors)
        case kinds.ContextualSettings():
            return ContextualReward(open_encoder(part.encoder)), fingerprints.of_model(part.encoder)
        case kinds.ClassifierSettings():
            return ClassifierReward(part), fingerprints.of_model(part.model)
        case kinds.RewardModelSettings():
            return RewardModelReward(part.model), fingerprints.of_model(part.model)
        case kinds.JudgeSettings():
            return JudgeReward(name, part, answers), ""
        case kinds.FunctionSettings():
            code = find_user_code(part.function)
            called = part.function if name == part.kind else f"{name} ({part.function})"
            hosted = HostedFunction(f"reward {called}", code, part.timeout)
            return UserReward(hosted, corpus.columns), ""
        case kinds.CallableSettings():
            if name not in callables:
                raise InputError(f"the reward {name} is a callable: pass it to Python's rewards=")
            function = LocalFunction(f"reward {name}", callables[name], part.timeout)
            return UserReward(function, corpus.columns), ""
        case kinds.OverlapSettings():
            return lexical.LexicalReward(partial(lexical.overlap, order=part.order)), ""
        case kinds.LengthSettings():
            return lexical.LexicalReward(partial(lexical.length, target=part.target)), ""
        case kinds.RepetitionSettings():
            return lexical.LexicalReward(lexical.repetition), ""
        case kinds.DiversitySettings():
            return lexical.LexicalReward(lexical.Diversity(corpus.word_counts())), ""
        case kinds.SpecificitySettings():
            references = corpus.train.references(np.arange(len(corpus.train)))
            specificity = lexical.Specificity(map(words, references), corpus.max_response)
            return lexical.LexicalReward(specificity), ""
        case kinds.ToySettings():
            return lexical.toy_reward, ""
        case kinds.AdemSettings():
            # Imported here because it needs torch, which most rewards do without.
            from raydialog.rewards.adem.reward import AdemReward

            adem = AdemReward(user_path(part.path), part.max_disagreement)
            return adem, adem.fingerprint
