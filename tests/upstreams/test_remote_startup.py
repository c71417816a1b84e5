"""Options that cannot apply are refused by name, before anything is served."""

import asyncio
import socket

import pytest

from endturn.core.conversation import Chat, Message
from endturn.core.errors import SetupError
from endturn.core.objections import Objections
from endturn.core.params import GenerationParams
from endturn.core.request import Request
from endturn.launch.backend import open_backend
from endturn.launch.options import ModelOptions
from endturn.upstreams.transport import UpstreamError
from tests.support.models import CAT, END_OF_TEXT, END_OF_TURN


def ask_once(mock, /, **options):
    async def ask():
        given = {"model": "large", "engine": "remote", "base_url": mock.url} | options
        backend = await open_backend(ModelOptions(**given))
        try:
            request = Request([Chat([Message("user", "Hi")])], GenerationParams())
            reply = await backend.start(request, Objections("error"), heavy=True)
            return await reply.collect()
        finally:
            await backend.aclose()

    return asyncio.run(ask())


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base_url": None}, "needs --base-url"),
        ({"base_url": "me:hunter2@localhost"}, "^--base-url must be a URL such as [^@]*$"),
        ({"dtype": "float32"}, "--dtype does not apply to the remote engine"),
        ({"chat_template": "chatml-tools"}, "--chat-template does not apply"),
        ({"engine_flags": ["--enforce-eager"]}, "--enforce-eager is not a flag"),
        ({"tokenizer": "somewhere"}, "--tokenizer needs an --upstream that takes stop_token_ids"),
        ({"upstream": "vllm", "add_stop_token": ["2"]}, "--add-stop-token needs the checkpoint"),
        ({"default_chat_template_kwargs": {"a": 1}}, "kwargs needs --upstream vllm"),
        ({"sampling_defaults": {"top_k": 5}}, "top_k: the remote engine cannot apply it"),
        ({"upstream": "vlm"}, "cannot read 'vlm'.* Give openai, vllm or a file"),
        ({"upstream": __file__}, "is not a report"),
        ({"engine": "anthropic", "upstream": "vllm"}, "--upstream does not apply"),
        ({"engine": "auto"}, "--base-url needs --engine remote"),
        ({"model": ModelOptions().model}, "Name the upstream's model.*'large', 'small'"),
    ],
)
def test_mistake_is_named(upstream, options, message):
    with pytest.raises(SetupError, match=message):
        ask_once(upstream, **options)


def test_key_that_cannot_be_sent_is_not_quoted(upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-one\nsk-two")
    with pytest.raises(SetupError, match=r"^OPENAI_API_KEY: the key has characters that cannot"):
        ask_once(upstream)


def test_operators_settings_reach_the_upstream(upstream, stale_checkpoint):
    ask_once(
        upstream,
        model=str(stale_checkpoint),
        upstream="vllm",
        add_stop_token=[str(CAT)],
        sampling_defaults={"top_k": 5},
        default_chat_template_kwargs={"mood": "calm"},
    )
    assert set(upstream.body["stop_token_ids"]) == {END_OF_TEXT, END_OF_TURN, CAT}
    assert (upstream.body["top_k"], upstream.body["chat_template_kwargs"]) == (5, {"mood": "calm"})
    assert "authorization" not in upstream.received[0].headers


def test_upstream_that_is_down_fails_requests_and_not_the_start(upstream):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))  # The port stays ours, and refuses connections.
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(UpstreamError, match="connection to the upstream failed"):
            ask_once(upstream, model=ModelOptions().model, base_url=url, upstream_retries=0)
