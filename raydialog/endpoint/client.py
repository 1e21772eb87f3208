"""A client for OpenAI-compatible endpoints, with deadlines, back-off and bounded concurrency.

Requests run on an event loop, because only a coroutine can be cancelled in the middle of a read.
"""

import asyncio
import math
import os
import random
import re
import threading
import time
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from raydialog.cancellation import wait_for_result
from raydialog.endpoint import keys
from raydialog.errors import InputError, ServiceError

RATE_LIMIT_SECONDS = 90.0
"""How long a request is retried while the endpoint rate-limits every request."""
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 16.0
MAX_RETRY_AFTER_SECONDS = 120.0
MAX_SERVER_ERRORS = 6
"""Attempts at a request that end in a connection error, a timeout or a server error."""
_CONNECT_SECONDS = 5
_LIVENESS_SECONDS, _LIVENESS_ATTEMPTS = 12, 3
_REFUSAL_STATUSES = (400, 413, 422)
_RETRYABLE_STATUSES = (408, 409)
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class RefusalError(InputError):
    """The server works, but rejects or can't answer this request, whose text may be the cause."""


@dataclass(frozen=True)
class EndpointOptions:
    """The settings of an endpoint. They hold no key: each process reads its own environment."""

    label: str
    """The prefix of error messages, such as `reward judge`."""
    url: str
    model: str
    api_key_env: str | None
    key_setting: str
    """How an error message refers to the setting that `api_key_env` came from."""
    timeout: float
    """The deadline in seconds for one attempt, from connecting to the response's last byte."""
    concurrency: int
    max_attempts: int = 3
    """Attempts at a request that time out, and attempts that return an unusable response."""


class Endpoint:
    """Sends chat completion requests. It can be pickled, and called from several threads."""

    def __init__(self, options: EndpointOptions) -> None:
        keys.validate_url(options.url, options.api_key_env, options.label)
        self._options, self._extras_index = options, 0
        self._semaphore = asyncio.Semaphore(options.concurrency)
        self._last_success_time = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self._options,)

    def check_is_alive(self) -> None:
        """Raise `ServiceError` if the server doesn't respond, without waiting for `timeout`.

        Any HTTP status counts as a response, as not every server lists its models.
        """
        import openai

        client = self._client

        async def list_models() -> None:
            for attempt_count in range(1, _LIVENESS_ATTEMPTS + 1):
                try:
                    async with asyncio.timeout(min(self._options.timeout, _LIVENESS_SECONDS)):
                        await client.get("/models", cast_to=bytes)
                    return
                except openai.APIStatusError:
                    return
                except (openai.APIConnectionError, TimeoutError) as error:
                    reason = str(error) or "Request timed out."
                if attempt_count < _LIVENESS_ATTEMPTS:
                    await asyncio.sleep(compute_backoff_seconds(attempt_count))
            raise ServiceError(self._format_error(f"failed: {reason} Is the server running?"))

        _run_coroutine(list_models())

    def map[Item, Value](
        self, function: Callable[[Item], Awaitable[Value]], items: Iterable[Item]
    ) -> list[Value | InputError]:
        """Await `function` on `concurrency` items at a time, returning errors in place of values.

        After `2 * concurrency` consecutive `ServiceError`s, the remaining items fail unsent.
        """
        _ = self._client  # A missing key fails the whole call.
        service_errors: list[ServiceError] = []

        async def process_item(item: Item) -> Value | InputError:
            async with self._semaphore:
                if len(service_errors) >= 2 * self._options.concurrency:
                    return service_errors[0]
                try:
                    value = await function(item)
                except RefusalError as error:
                    return error
                except ServiceError as error:
                    service_errors.append(error)
                    return error
                service_errors.clear()
                return value

        async def process_items() -> list[Value | InputError]:
            tasks = [asyncio.create_task(process_item(item)) for item in items]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        return _run_coroutine(process_items())

    async def complete[Value](
        self,
        request: Mapping[str, Any],
        parse: Callable[[str], Value | None],
        expected: str,
        extras: Sequence[Mapping[str, Any]] = ({},),
    ) -> tuple[Value, dict[str, int]]:
        """Return `parse` of the response's text, and the `requests` and `tokens` that were used.

        The request is repeated while `parse` returns None; `expected` names what it accepts.
        `extras` are alternative further arguments, best first: the first accepted one is used.
        """
        usage, extras_index = {"requests": 0, "tokens": 0}, self._extras_index
        attempt_count, text = 0, None
        while attempt_count < self._options.max_attempts:
            try:
                completion = await self._send_with_retries(
                    {**request, **extras[extras_index]}, usage
                )
            except RefusalError:
                if (extras_index := extras_index + 1) == len(extras):
                    raise
                continue
            # Only now is it known that the extras were at fault, and not an overlong text.
            self._extras_index, attempt_count = extras_index, attempt_count + 1
            with suppress(AttributeError, TypeError, ValueError, OverflowError):
                usage["tokens"] += int(completion.usage.total_tokens)
            try:
                choice = completion.choices[0]
                if choice.finish_reason == "content_filter":
                    raise RefusalError(self._format_error("failed: finish_reason=content_filter"))
                # A server that cuts text at max_tokens may split a surrogate pair.
                text = _LONE_SURROGATE.sub("\ufffd", choice.message.content or "")
            except AttributeError, LookupError, TypeError:
                continue
            if (value := parse(text)) is not None:
                return value, usage
        if text is None:
            problem = f"returned no chat completion in {attempt_count} attempts"
            raise ServiceError(self._format_error(problem))
        problem = f"returned no {expected} in {attempt_count} attempts: {text!r}"
        raise RefusalError(self._format_error(problem))

    async def _send_with_retries(self, request: Mapping[str, Any], usage: dict[str, int]) -> Any:
        """Return the parsed response to `request`, or None if it is not JSON. Updates `usage`."""
        import openai

        options, failure_counts = self._options, Counter[str]()
        rate_limited_since = math.inf
        while True:
            usage["requests"] += 1
            retry_after = 0.0
            try:
                async with asyncio.timeout(options.timeout):
                    create = self._client.chat.completions.create
                    completion = await create(model=options.model, **request)
                self._last_success_time = time.monotonic()
                return completion
            except UnicodeEncodeError as error:
                problem = f"was not sent the request, which can't be encoded: {error.reason}"
                raise RefusalError(self._format_error(problem)) from None
            except ValueError, RecursionError:
                return None
            except TimeoutError:
                kind, reason = "timeout", f"Request timed out (timeout={options.timeout:g} seconds)"
            except openai.APIStatusError as error:
                reason = f"Error code: {error.status_code} {error.body or ''}"
                kind, retry_after = self._classify_status(error, reason), _parse_retry_after(error)
            except openai.APIError as error:
                kind, reason = "server", str(error)
            failure_counts[kind] += 1
            if kind == "rate_limit":
                # While other requests succeed, the limit only slows this one down.
                rate_limited_since = min(rate_limited_since, time.monotonic())
                elapsed = time.monotonic() - max(rate_limited_since, self._last_success_time)
                is_exhausted = elapsed >= RATE_LIMIT_SECONDS
            else:
                is_exhausted = (
                    failure_counts["timeout"] >= options.max_attempts
                    or failure_counts["timeout"] + failure_counts["server"] >= MAX_SERVER_ERRORS
                )
            if is_exhausted:
                raise ServiceError(self._format_error(f"failed: {reason}"))
            await asyncio.sleep(max(retry_after, compute_backoff_seconds(failure_counts[kind])))

    def _classify_status(self, error: Any, reason: str) -> str:
        """Return `rate_limit` or `server` if the HTTP `error` is worth a retry, or else raise."""
        status = error.status_code
        if status == 429 and error.code != "insufficient_quota":
            return "rate_limit"
        if status >= 500 or status in _RETRYABLE_STATUSES:
            return "server"
        error_type = RefusalError if status in _REFUSAL_STATUSES else ServiceError
        hint = ""
        if status in (401, 403) and not self._api_key:
            hint = f"; no API key was sent: name its variable with {self._options.key_setting}"
        elif 300 <= status < 400:
            hint = "; redirects are not followed: set url to the final address"
        raise error_type(self._format_error(f"failed: {reason}") + hint) from None

    def _format_error(self, problem: str) -> str:
        if self._api_key:  # A server may repeat it in its error.
            problem = problem.replace(self._api_key, "...")
        problem = _LONE_SURROGATE.sub("\ufffd", " ".join(problem.split()))
        return f"{self._options.label}: {self._options.url} {problem:.200}"

    @cached_property
    def _api_key(self) -> str | None:
        return keys.read_api_key(self._options.url, self._options.api_key_env, self._options.label)

    @cached_property
    def _client(self) -> Any:
        import openai

        url, api_key = self._options.url, self._api_key

        async def replace_headers(request: Any) -> None:
            # The client adds headers from OPENAI_ORG_ID, OPENAI_PROJECT_ID, OPENAI_CUSTOM_HEADERS
            # and OPENAI_ADMIN_KEY. Starting from none also covers variables that it may add later.
            request.headers.clear()
            request.headers["Host"] = request.url.netloc.decode()
            request.headers.update({"Accept": "application/json", "User-Agent": "raydialog"})
            if request.content:
                request.headers["Content-Type"] = "application/json"
                request.headers["Content-Length"] = str(len(request.content))
            if api_key:
                request.headers["Authorization"] = f"Bearer {api_key}"

        # A proxy can read an http request, but only tunnels an https one.
        is_local_http = keys.is_loopback_url(url) and url.lower().startswith("http:")
        client = openai.AsyncOpenAI(
            base_url=url,
            api_key=api_key or "none",  # The client requires one.
            timeout=openai.Timeout(None, connect=_CONNECT_SECONDS),
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(
                follow_redirects=False,
                trust_env=not is_local_http,
                event_hooks={"request": [] if keys.is_openai_url(url) else [replace_headers]},
            ),
        )
        _ = client.chat.completions  # Its slow import must not count towards a deadline.
        weakref.finalize(self, _close_client, client, _get_event_loop()).atexit = False
        return client


def compute_backoff_seconds(failure_count: int) -> float:
    """Return the exponential delay after `failure_count` failures, less up to 25% of jitter."""
    seconds = min(INITIAL_BACKOFF_SECONDS * 2.0 ** min(failure_count - 1, 32), MAX_BACKOFF_SECONDS)
    return seconds * random.SystemRandom().uniform(0.75, 1)


def _parse_retry_after(error: Any) -> float:
    """Return the seconds that the response's headers ask for, or 0. A date is left to back-off."""
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (seconds := float(error.response.headers[header]) * unit) > 0:
                return min(seconds, MAX_RETRY_AFTER_SECONDS)
    return 0.0


_LOOP_LOCK = threading.Lock()


@cache
def _start_event_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Start the loop of `process_id` on a daemon thread. A forked process inherits no thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="endpoint", daemon=True).start()
    return loop


def _get_event_loop() -> asyncio.AbstractEventLoop:
    with _LOOP_LOCK:
        return _start_event_loop(os.getpid())


def _run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    return wait_for_result(asyncio.run_coroutine_threadsafe(coroutine, _get_event_loop()))


def _close_client(client: Any, loop: asyncio.AbstractEventLoop) -> None:
    asyncio.run_coroutine_threadsafe(client.close(), loop)
