"""Which headers reach which endpoint. Remote hosts are served by an in-process transport."""

import json
from functools import partial

import httpx2
import openai
import pytest

from raydialog import InputError
from raydialog.config.keys import validate
from raydialog.config.rewards import JudgeSettings
from raydialog.config.section import validate_endpoints
from raydialog.config.settings import Settings
from raydialog.data.example import Example, Message
from raydialog.endpoint.keys import read_api_key, validate_url
from raydialog.rewards.judge import JudgeReward
from tests.endpoints import JsonHandler, serving

COMPLETION = {"choices": [{"message": {"content": '{"score": 3}'}}]}
JUDGE = {"reward.kind": "judge", "reward.model": "m", "reward.rubric": "r"}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, f"ambient-{name.lower()}")
    custom_headers = "X-Gateway: ambient\nAuthorization: ambient\nUser-Agent: ambient"
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", custom_headers)
    monkeypatch.setenv("JUDGE_KEY", "judge-secret")


@pytest.fixture
def requests(monkeypatch):
    recorded = []

    def handle_request(request):
        recorded.append(request)
        return httpx2.Response(200, json=COMPLETION)

    transport = httpx2.MockTransport(handle_request)
    client_factory = partial(openai.DefaultAsyncHttpxClient, transport=transport)
    monkeypatch.setattr(openai, "DefaultAsyncHttpxClient", client_factory)
    return recorded


def request_score(url, api_key_env=None):
    settings = JudgeSettings(url=url, model="m", rubric="r", api_key_env=api_key_env)
    return JudgeReward("judge", settings, None)([Example([Message("user", "hi")])], ["a"])[0]


@pytest.mark.parametrize("url", ["https://judge.invalid/v1", "http://localhost:1/v1"])
@pytest.mark.parametrize(
    ("api_key_env", "authorization"), [(None, None), ("JUDGE_KEY", "Bearer judge-secret")]
)
def test_other_endpoints_receive_only_the_named_key(requests, url, api_key_env, authorization):
    assert request_score(url, api_key_env) == 3
    assert [request.method for request in requests] == ["GET", "POST"]
    for request in requests:
        assert request.headers.get("Authorization") == authorization
        assert "ambient" not in str(request.headers.raw)
    assert json.loads(requests[1].content)["model"] == "m"


def test_openai_receives_its_key_and_organisation(requests, monkeypatch):
    monkeypatch.delenv("OPENAI_CUSTOM_HEADERS")
    assert request_score("https://api.openai.com/v1") == 3
    assert requests[1].headers["Authorization"] == "Bearer ambient-openai_api_key"
    assert requests[1].headers["OpenAI-Organization"] == "ambient-openai_org_id"


@pytest.mark.parametrize(
    ("url", "is_implied"),
    [
        ("https://API.openai.com:443/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.invalid/v1", False),
        ("https://judge.invalid/api.openai.com", False),
        ("http://127.0.0.1:8000/v1", False),
    ],
)
def test_openai_key_is_implied_only_for_https_on_its_host(url, is_implied):
    assert read_api_key(url, None, "judge") == ("ambient-openai_api_key" if is_implied else None)


@pytest.mark.parametrize("host", ["judge.invalid", "192.0.2.1", "localhost.invalid", "0.0.0.0"])
def test_key_over_remote_http_is_refused(host):
    validate_url(f"http://{host}/v1", None, "judge")
    with pytest.raises(InputError, match="would receive the key unencrypted"):
        validate_url(f"http://{host}/v1", "JUDGE_KEY", "judge")


@pytest.mark.parametrize(
    "url",
    [
        "http://[::1]:8000/v1",
        "https://gateway.invalid/accounts/0123456789abcdef0123456789abcdef/hf-inference/v1",
        "https://gateway.invalid/task-classifier/v1",
    ],
)
def test_urls_without_keys_are_accepted(url):
    settings = validate(Settings, JUDGE | {"reward.url": url, "reward.api_key_env": "JUDGE_KEY"})
    validate_endpoints(settings)
    assert settings.reward.url == url


@pytest.mark.parametrize(
    "suffix", ["/judge-secret/v1", "/judge%2Dsecret", "/v1#secret", "/sk-secret123/v1"]
)
@pytest.mark.parametrize("section", ["reward", "checks.other", "partner.held_out.other"])
def test_url_with_a_key_is_refused_without_echo_but_stored_settings_load(section, suffix):
    values = {"partner.kind": "traveller", "reward.kind": "none"}
    values |= {f"{section}.url": f"https://judge.invalid{suffix}", f"{section}.model": "m"}
    if not section.startswith("partner"):
        values |= {f"{section}.kind": "judge", f"{section}.rubric": "r"}
    settings = validate(Settings, values)
    with pytest.raises(InputError, match=f"^{section}: url .*api_key_env") as error:
        validate_endpoints(settings)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("key", ["sk-secret", "gsk_secret0123", "0A1B2C", "A0B1C2D3E4F5A6B7C8D9"])
def test_key_in_place_of_a_variable_name_is_refused_without_echo(key):
    values = JUDGE | {"reward.url": "http://localhost:1/v1", "reward.api_key_env": key}
    with pytest.raises(InputError, match="not the key itself") as error:
        validate(Settings, values)
    assert key not in str(error.value)


def test_unset_variable_is_named_before_any_request(requests):
    with pytest.raises(InputError, match=r"^reward judge: .* variable ABSENT_KEY is unset"):
        request_score("http://localhost:1/v1", "ABSENT_KEY")
    assert not requests


class RecordingHandler(JsonHandler):
    def do_POST(self):
        self.received()
        self.server.requests.append(self.headers)
        self.send(self.server.status, COMPLETION)

    def end_headers(self):
        self.send_header("Location", getattr(self.server, "location", "/"))
        super().end_headers()


def test_401_without_a_key_names_the_setting(monkeypatch):
    with serving(RecordingHandler, monkeypatch) as server:
        server.status = 401
        error = request_score(server.url)
    assert "no API key was sent" in str(error) and "reward.api_key_env" in str(error)
    assert "ambient" not in str(server.requests[0])


def test_key_reaches_neither_a_proxy_nor_a_redirect_target(monkeypatch):
    with (
        serving(RecordingHandler, monkeypatch) as server,
        serving(RecordingHandler, monkeypatch) as other_server,
    ):
        server.status, other_server.status = 307, 200
        server.location = f"{other_server.url}/chat/completions"
        monkeypatch.setenv("http_proxy", other_server.url.removesuffix("/v1"))
        monkeypatch.delenv("no_proxy")
        monkeypatch.delenv("NO_PROXY", raising=False)
        error = request_score(server.url, "JUDGE_KEY")
    assert "redirects are not followed" in str(error)
    assert [headers["Authorization"] for headers in server.requests] == ["Bearer judge-secret"]
    assert not other_server.requests
