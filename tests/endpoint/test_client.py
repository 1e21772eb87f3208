"""Back-off, deadlines, cancellation and malformed responses."""

import asyncio
import signal
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import httpx2
import openai
import pytest

from raydialog.cancellation import CancellingExecutor
from raydialog.endpoint import client
from raydialog.endpoint.client import Endpoint, EndpointOptions, RefusalError
from raydialog.errors import ServiceError
from tests.endpoints import JsonHandler, serving


def create_endpoint(url="http://localhost:1/v1", timeout=30):
    return Endpoint(EndpointOptions("partner m", url, "m", None, "api_key_env", timeout, 1))


def request_texts(endpoint, prompts=("hi",)):
    async def request_text(prompt):
        request = {"messages": [{"role": "user", "content": prompt}]}
        return (await endpoint.complete(request, lambda text: text or None, "text"))[0]

    return endpoint.map(request_text, prompts)


def create_response(content="ok", **choice):
    message = {"message": {"content": content}, **choice}
    return httpx2.Response(200, json={"choices": [message]})


@pytest.fixture
def mock_server(monkeypatch):
    """An in-process server that calls `respond`, with a `clock` that only back-off advances."""
    server = SimpleNamespace(clock=0.0, request_times=[])
    real_sleep = asyncio.sleep

    async def advance_clock(seconds):
        server.clock += seconds
        await real_sleep(0)

    def handle_request(request):
        server.request_times.append(server.clock)
        return server.respond()

    transport = httpx2.MockTransport(handle_request)
    client_factory = partial(openai.DefaultAsyncHttpxClient, transport=transport)
    monkeypatch.setattr(openai, "DefaultAsyncHttpxClient", client_factory)
    monkeypatch.setattr(asyncio, "sleep", advance_clock)
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: server.clock))
    return server


@pytest.mark.parametrize(
    "headers", [{}, {"Retry-After": "1"}, {"Retry-After-Ms": "5"}, {"Retry-After": "soon"}]
)
def test_backoff_outlasts_a_one_minute_rate_limit(mock_server, headers):
    mock_server.respond = lambda: (
        httpx2.Response(429, headers=headers) if mock_server.clock < 65 else create_response()
    )
    assert request_texts(create_endpoint()) == ["ok"]
    assert len(mock_server.request_times) <= 12


def test_retry_after_is_honoured(mock_server):
    responses = [create_response(), httpx2.Response(429, headers={"Retry-After": "100"})]
    mock_server.respond = responses.pop
    assert request_texts(create_endpoint()) == ["ok"]
    assert mock_server.request_times == [0, 100]


@pytest.mark.parametrize(
    ("status", "code", "max_seconds"),
    [(429, None, 2 * 106), (429, "insufficient_quota", 0), (503, None, 31), (404, None, 0)],
)
def test_permanent_failure_ends_in_bounded_time(mock_server, status, code, max_seconds):
    mock_server.respond = lambda: httpx2.Response(status, json={"error": {"code": code}})
    errors = request_texts(create_endpoint(), ["hi"] * 50)
    assert all(isinstance(error, ServiceError) and str(status) in str(error) for error in errors)
    assert mock_server.clock <= max_seconds


def test_lone_surrogate_in_a_response_is_replaced(mock_server):
    body = rb'{"choices": [{"message": {"content": "ok \ud83d"}}]}'
    headers = {"Content-Type": "application/json"}
    mock_server.respond = lambda: httpx2.Response(200, content=body, headers=headers)
    assert request_texts(create_endpoint()) == ["ok \ufffd"]


def test_lone_surrogate_in_a_request_is_reported_as_the_cause(mock_server):
    (error,) = request_texts(create_endpoint(), ["\ud83d"])
    assert "can't be encoded: surrogates not allowed" in str(error)


@pytest.mark.parametrize(
    ("respond", "error_type", "message"),
    [
        (partial(create_response, ""), RefusalError, "returned no text in 3 attempts"),
        (partial(create_response, finish_reason="content_filter"), RefusalError, "content_filter"),
        (partial(create_response, 7), ServiceError, "returned no chat completion"),
        (partial(httpx2.Response, 200, text="<html>"), ServiceError, "returned no chat completion"),
    ],
)
def test_unusable_response_reports_its_cause(mock_server, respond, error_type, message):
    mock_server.respond = respond
    (error,) = request_texts(create_endpoint())
    assert isinstance(error, error_type) and message in str(error)


class SlowHandler(JsonHandler):
    """Sends a byte every 50 ms for 20 seconds, so that no single read times out."""

    def do_POST(self):
        self.server.requests.append(self.received())
        self.do_GET()

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "400")
        self.end_headers()
        with suppress(OSError):
            for _ in range(400):
                self.wfile.write(b" ")
                time.sleep(0.05)


def test_timeout_is_a_deadline_for_the_whole_response(monkeypatch):
    with serving(SlowHandler, monkeypatch) as server:
        endpoint, start_time = create_endpoint(server.url, timeout=0.3), time.monotonic()
        (error,) = request_texts(endpoint)
        with pytest.raises(ServiceError, match="timed out"):
            endpoint.check_is_alive()
    assert "timed out (timeout=0.3 seconds)" in str(error)
    assert time.monotonic() - start_time < 15


class RateLimitingHandler(JsonHandler):
    def do_POST(self):
        self.received()
        self.send(429, {})
        self.server.on_request()


def test_ctrl_c_interrupts_backoff_on_the_main_thread(monkeypatch):
    with serving(RateLimitingHandler, monkeypatch) as server:
        monkeypatch.setattr(client, "INITIAL_BACKOFF_SECONDS", 16)
        server.on_request = partial(signal.raise_signal, signal.SIGINT)
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        start_time = time.monotonic()
        try:
            with pytest.raises(KeyboardInterrupt):
                request_texts(create_endpoint(server.url))
        finally:
            signal.signal(signal.SIGINT, previous_handler)
    assert time.monotonic() - start_time < 10


def test_executor_shutdown_cancels_backoff_on_a_worker_thread(monkeypatch):
    with serving(RateLimitingHandler, monkeypatch) as server:
        request_received, executor = threading.Event(), CancellingExecutor(1)
        server.on_request = request_received.set
        future = executor.submit(request_texts, create_endpoint(server.url))
        assert request_received.wait(30)
        executor.shutdown(cancel_futures=True)
    assert isinstance(future.exception(), CancelledError)
