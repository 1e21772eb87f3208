"""Language models that play the user: a frozen one of our own, or one behind an endpoint."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from raydialog import fingerprints
from raydialog.config.partners import PartnerSettings
from raydialog.config.settings import SamplingSettings
from raydialog.data.example import Example, Message
from raydialog.endpoint.client import Endpoint, EndpointOptions
from raydialog.errors import InputError
from raydialog.partners.partner import Partner
from raydialog.partners.turn import Turn
from raydialog.policies.stored import StoredModel


class SimulatedUser(Partner):
    """A model that sees the conversation from the user's side, under instructions of its own."""

    gives_rewards = False

    def __init__(self, settings: PartnerSettings) -> None:
        self._settings = settings

    def answer(self, conversations: Sequence[Example], seed: int) -> list[Turn | InputError]:
        texts = self._write([self._view(conversation) for conversation in conversations], seed)
        return [text if isinstance(text, InputError) else self._parse_turn(text) for text in texts]

    @abstractmethod
    def _write(self, views: Sequence[Sequence[Message]], seed: int) -> Sequence[str | InputError]:
        """Return the next message of each of `views`, or the error of one that failed."""

    def _parse_turn(self, text: str) -> Turn:
        message, end_marker, _ = text.partition(self._settings.end)
        return Turn(message.strip() or None, done=bool(end_marker))

    def _view(self, conversation: Example) -> list[Message]:
        """The speakers swap roles. The policy's instructions and tools are not for the partner."""
        columns = conversation.columns
        instructions = re.sub(
            r"\{([^{}]+)\}",
            lambda match: str(columns.get(match[1], match[0])),
            self._settings.instructions or "",
        )
        spoken = [
            Message("user" if turn.role == "assistant" else "assistant", turn.content)
            for turn in conversation.messages
            if turn.role in ("user", "assistant")
        ]
        return [Message("system", instructions), *spoken] if instructions else spoken


class ModelPartner(SimulatedUser):
    """A frozen model of ours or from Hugging Face, which is loaded wherever it is first used."""

    def __init__(self, settings: PartnerSettings) -> None:
        super().__init__(settings)
        assert settings.model
        self._stored = StoredModel.find(settings.model)
        self.fingerprint = self._stored.fingerprint

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_policy"}

    @cached_property
    def _policy(self) -> Any:
        return self._stored.policy("auto")

    def _write(self, views: Sequence[Sequence[Message]], seed: int) -> list[str]:
        from raydialog.policies.decoding import Decoding

        temperature = self._settings.temperature
        sampling = SamplingSettings(temperature=temperature) if temperature else None
        how = Decoding(sampling=sampling, seed=seed)
        return self._stored.write(self._policy, views, (), how, self._settings.max_tokens)


class EndpointPartner(SimulatedUser):
    """A model behind an OpenAI-compatible endpoint."""

    def __init__(self, name: str, settings: PartnerSettings, key: str = "partner") -> None:
        """`key` is the dotted key of `settings`, for error messages."""
        super().__init__(settings)
        assert settings.url and settings.model
        self._endpoint = Endpoint(
            EndpointOptions(
                label=f"partner {name}",
                url=settings.url,
                model=settings.model,
                api_key_env=settings.api_key_env,
                key_setting=f"{key}.api_key_env",
                timeout=settings.timeout,
                concurrency=settings.concurrency,
            )
        )
        self._endpoint.check_is_alive()
        self.fingerprint = fingerprints.of_texts(settings.model)

    def _write(self, views: Sequence[Sequence[Message]], seed: int) -> list[str | InputError]:
        settings = self._settings
        options = {"temperature": settings.temperature, "max_tokens": settings.max_tokens}
        seeds = (np.random.SeedSequence(seed).generate_state(len(views)) >> 1).tolist()
        requests = [
            {"messages": [turn.as_dict() for turn in view], "seed": own_seed, **options}
            for view, own_seed in zip(views, seeds, strict=True)
        ]
        return self._endpoint.map(self._request_text, requests)

    async def _request_text(self, request: dict[str, Any]) -> str:
        text, _ = await self._endpoint.complete(request, lambda text: text.strip() or None, "text")
        return text
