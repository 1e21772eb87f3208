"""The settings whose values depend on files: paths, a model's limits and a saved model's shape."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raydialog.config.card import Card, is_foreign, read_card
from raydialog.config.data import DataSettings, is_local
from raydialog.config.policies import PolicySettings, PretrainedSettings
from raydialog.config.rewards import parts_of
from raydialog.config.section import Section, Trait, keys_with
from raydialog.config.settings import CriticSettings, Settings
from raydialog.errors import InputError
from raydialog.huggingface import ADAPTER, base_of, read_json, window_of
from raydialog.storage import Location, portable_name, user_path

CHAT_CONTEXT, CHAT_RESPONSE = 2048, 256
"""A pretrained model's default limits, in tokens."""
RLLIB_IMPLIES: dict[str, dict[str, Any]] = {
    "loss": {"mle": 0.0, "alpha": 1.0},
    "train": {"device": "cpu", "precision": "float32"},
    "actors": {"samplers": 0, "scorers": 1, "learners": 1},
}
"""What is true of every RLlib trial, and so is what its results record."""


class Resolver:
    """Makes settings final, so that they mean the same on every node.

    It remembers what it found on the driver's disk, so a copy of it in an actor needs no files.
    """

    def __init__(self, start_copies: Mapping[str, str] | None = None) -> None:
        """`start_copies` stand in for the starting models that are no longer in their folders."""
        self._start_copies = dict(start_copies or {})
        self._paths: dict[str, str] = {}
        self._models: dict[str, _Model] = {}
        self._cards: dict[str, Card | None] = {}

    def __call__(self, settings: Settings) -> Settings:
        """Add absolute paths, a starting model's shape, and the policy's and RLlib's defaults."""
        data, policy, path = settings.data, settings.policy, self._resolve_path(settings.data.path)
        copy = self._start_copies.get(settings.train.start_from or "")
        train = settings.train.with_start_copy(copy)
        folder = train.start_source
        if folder and (card := self._card(folder)):
            policy = _saved_shape(policy, card.policy)
            own = data.model_fields_set & {"max_context", "max_response", "split_version"}
            own |= {"columns"}
            if self._resolve_path(card.data.path) != path:  # Its splits are of another corpus.
                own |= {"split_version"}
            data = card.data.model_copy(update={key: getattr(data, key) for key in own})
        elif folder or policy.model:
            if folder:  # Anyone's Hugging Face model or adapter is just a `policy.model`.
                if not policy.model:
                    policy = _saved_shape(policy, PretrainedSettings(model=folder))
                policy = policy.model_copy(update={"model": folder})
                train = train.model_copy(update={"start_from": None})
            assert isinstance(policy, PretrainedSettings)
            model = self._model(policy.model)
            policy = policy.model_copy(update=model.adapter).read_from(model.source, model.base)
            data = fill_unset(data, model.limits(data))
        sections = {
            "data": data.model_copy(update={"path": path}),
            "policy": policy,
            "train": fill_unset(train, policy.train_defaults),
        }
        for name, implied in RLLIB_IMPLIES.items() if settings.rllib else ():
            sections[name] = fill_unset(sections.get(name, getattr(settings, name)), implied)
        return settings.model_copy(update=sections)

    def _resolve_path(self, path: str) -> str:
        if path not in self._paths:
            is_file = is_local(path) and os.path.exists(user_path(path))  # noqa: PTH110 (never raises)
            self._paths[path] = str(user_path(path).absolute()) if is_file else path
        return self._paths[path]

    def _card(self, folder: str) -> Card | None:
        if folder not in self._cards:
            self._cards[folder] = None if is_foreign(folder) else read_card(Location.of(folder))
        return self._cards[folder]

    def _model(self, name: str) -> "_Model":
        if name not in self._models:
            self._models[name] = _Model.read(name)
        return self._models[name]


@dataclass(frozen=True)
class _Model:
    """What a Hugging Face model's own files say about the settings."""

    source: str
    base: str | None
    adapter: dict[str, Any]
    """The settings under `policy` that an adapter has already decided."""
    window: int | None
    is_causal: bool

    @classmethod
    def read(cls, name: str) -> "_Model":
        saved, base = read_json(name, ADAPTER) or {}, base_of(name)
        adapter: dict[str, Any]
        adapter = {"adapter": str(saved.get("peft_type", "lora")).lower() if base else None}
        if base:
            targets = saved.get("target_modules") or "all-linear"
            adapter |= {
                "lora": saved.get("r"),
                "lora_alpha": float(saved.get("lora_alpha") or saved.get("alpha") or 32),
                "lora_targets": targets if isinstance(targets, str) else ",".join(sorted(targets)),
            }
        config = read_json(base or name, "config.json") or {}
        is_causal = not config.get("is_encoder_decoder")
        return cls(portable_name(name), base, adapter, window_of(config), is_causal)

    def limits(self, data: DataSettings) -> dict[str, int]:
        """Default limits that fit real chats, as far as the model's window lets them."""
        window = self.window or 2**62
        given = "max_response" in data.model_fields_set
        response = data.max_response if given else min(CHAT_RESPONSE, max(window // 4, 1))
        room = window - response if self.is_causal else window
        return {"max_response": response, "max_context": max(min(CHAT_CONTEXT, room), 1)}


def resumable_keys(settings: Settings) -> list[str]:
    """The keys that may change between runs of one sweep."""
    # A learning rate that falls to 0 at the end depends on where that is.
    length = ("train.epochs", "train.max_steps") * (settings.train.lr_schedule != "constant")
    return [key for key in keys_with(Trait.RESUMABLE, settings) if key not in length]


def unused_keys(settings: Settings) -> dict[str, str]:
    """The keys that this trial never reads, each with the reason."""
    loss, train, unused = settings.loss, settings.train, {}

    def add(reason: str, *keys: str) -> None:
        unused.update(dict.fromkeys(keys, reason))

    if train.start_from or settings.policy.model:
        add("the model brings its own tokens", "data.tokens", "data.vocabulary")
    if train.start_from:
        add("the starting model has its embeddings", "policy.vectors")
    if isinstance(policy := settings.policy, PretrainedSettings):
        if policy.adapter and not train.start_from:
            add(
                "the adapter has its own", "policy.lora", "policy.lora_alpha", "policy.lora_targets"
            )
        elif not policy.has_adapters:
            add("policy.lora is not set", "policy.lora_alpha", "policy.lora_targets")
        add("the model's files decide it", "policy.adapter")
    for key, partner in settings.partner.by_key().items() if settings.partner else ():
        add(f"that partner is a {partner.kind}", *(f"{key}.{name}" for name in partner.unread))
    if settings.rllib:  # It refuses whatever else it wouldn't read.
        return unused
    if not loss.uses_critic:
        add("the estimator has no critic", *(f"critic.{n}" for n in CriticSettings.model_fields))
    if not loss.alpha:
        add("loss.alpha is 0", *keys_with(Trait.POLICY_GRADIENT, settings))
    if train.tuning_rate and not loss.pretrain_epochs:
        add("train.tuning_rate applies from the first step", "train.learning_rate")
    parts = parts_of(settings.reward).values()
    # An example whose score ADEM doubts gets the MLE term instead.
    if not loss.has_mle_steps and not any(part.kind == "adem" for part in parts):
        add("it applies to the MLE term, and there is none", "policy.dropout")
    if not settings.actors.samplers:
        add("actors.samplers is 0", "actors.scorers")
    return unused


def fill_unset[Kind: Section](section: Kind, defaults: Mapping[str, Any]) -> Kind:
    """Return `section`, with `defaults` for the fields that were not set."""
    unset = {key: value for key, value in defaults.items() if key not in section.model_fields_set}
    return section.model_copy(update=unset)


def _saved_shape(asked: PolicySettings, saved: PolicySettings) -> PolicySettings:
    """The saved model's settings, after a check that those asked for don't contradict them."""
    for key in sorted(asked.model_fields_set - {"dropout", "vectors"}):
        if (ours := getattr(asked, key)) != (theirs := getattr(saved, key, None)):
            raise InputError(f"policy.{key} is {ours}, but {theirs} in train.start_from's model")
    return saved if saved.model else saved.model_copy(update={"dropout": asked.dropout})
