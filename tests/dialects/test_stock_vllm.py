"""The same requests go to endturn and to `vllm serve`, and the replies have the same shapes."""

import io
import json
import subprocess
import sys
import wave
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.support.models import CAT, MINILM, SMOL, WHISPER
from tests.support.server import ROOT, Server, environment, events, require_vllm
from tests.upstreams.peer import peer

pytestmark = pytest.mark.slow

VLLM = Path(sys.executable).with_name("vllm")
TEMPLATE = ROOT / "server/endturn/model/templates/chatml-tools.jinja"
ON_CHAT = "--max-model-len", 1024, "--chat-template", TEMPLATE
ASK = [{"role": "user", "content": "Name a river."}]
GREEDY = {"temperature": 0, "model": SMOL}
CHAT = {**GREEDY, "messages": ASK, "max_tokens": 3}
TEXT = {**GREEDY, "prompt": "Rivers are", "max_tokens": 3}
RESPONSE = {**GREEDY, "input": "Name a river.", "max_output_tokens": 16}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
SIDES = {"type": "object", "properties": {"side": {"enum": ["up", "down"]}}, "required": ["side"]}
CALL = {
    "tools": [{"type": "function", "function": {"name": "flip", "parameters": SIDES}}],
    "tool_choice": {"type": "function", "function": {"name": "flip"}},
    "max_tokens": 48,
}
PAIRS = {"model": MINILM, "documents": ["A trout.", "A swallow."]}

REQUESTS = {
    SMOL: {
        "models": ("/v1/models", None),
        "version": ("/version", None),
        "load": ("/load", None),
        "chat": ("/v1/chat/completions", CHAT),
        "chat stream": ("/v1/chat/completions", CHAT | STREAM),
        "chat scores": ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 2}),
        "chat ids": ("/v1/chat/completions", CHAT | {"return_token_ids": True}),
        "prompt scores": ("/v1/chat/completions", CHAT | {"prompt_logprobs": 0}),
        "call": ("/v1/chat/completions", CHAT | CALL),
        "call stream": ("/v1/chat/completions", CHAT | CALL | STREAM),
        "chats": ("/v1/chat/completions/batch", CHAT | {"messages": [ASK, ASK]}),
        "invocation": ("/invocations", CHAT),
        "text": ("/v1/completions", TEXT),
        "text stream": ("/v1/completions", TEXT | STREAM),
        "text scores": ("/v1/completions", TEXT | {"logprobs": 1, "echo": True}),
        "response": ("/v1/responses", RESPONSE),
        "response stream": ("/v1/responses", RESPONSE | {"stream": True}),
        "message": ("/v1/messages", CHAT),
        "message stream": ("/v1/messages", CHAT | {"stream": True}),
        "tokens": ("/tokenize", {"model": SMOL, "prompt": "Rivers"}),
        "token texts": ("/tokenize", {"model": SMOL, "messages": ASK, "return_token_strs": True}),
        "detokenized": ("/detokenize", {"model": SMOL, "tokens": [CAT]}),
        "error": ("/v1/chat/completions", CHAT | {"temperature": -1}),
    },
    MINILM: {
        "embedding": ("/v1/embeddings", {"model": MINILM, "input": ["tide", "tables"]}),
        "rerank": ("/v1/rerank", PAIRS | {"query": "Which one flies?"}),
        "score": ("/score", PAIRS | {"queries": "Which one flies?"}),
    },
    WHISPER: {
        "transcript": ("/v1/audio/transcriptions", {}),
        "segments": ("/v1/audio/transcriptions", {"response_format": "verbose_json"}),
        "transcript stream": (
            "/v1/audio/transcriptions",
            {"stream": "true", "stream_include_usage": "true"},
        ),
    },
}

KEPT = {
    *("function_call", "user", "prompt_cache_options", "words"),
    *("input_tokens_per_turn", "cached_tokens_per_turn", "output_tokens_per_turn"),
    *("tool_output_tokens", "tool_output_tokens_per_turn"),
    *("data[].permission[]", "error.code"),
}
KEPT_IN = {"call": {"choices[].message.content"}, "text scores": {"choices[].prompt_logprobs"}}
"""With `KEPT`, the differences that we keep on purpose. The page on moving names each."""


@pytest.fixture(scope="module")
def ours():
    others = [{"model": name, "engine": "transformers"} for name in (MINILM, WHISPER)]
    flags = [word for other in others for word in ("--also", json.dumps(other))]
    with Server(SMOL, *ON_CHAT, *flags, engine="vllm") as server:
        yield server


@contextmanager
def stock(model):
    require_vllm()
    flags = ["--enforce-eager", "--dtype", "float32"]
    if model == SMOL:
        flags += [*ON_CHAT, "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with peer(VLLM, "serve", model, *flags) as url, httpx.Client(base_url=url, timeout=180) as http:
        yield http


def send(http, route, body):
    """Return the status, and the reply's JSON or each of its events."""
    if body is None:
        reply = http.get(route)
    elif "/audio/" in route:
        form = {"model": WHISPER, "language": "en", "max_completion_tokens": "8", **body}
        reply = http.post(route, data=form, files={"file": ("tone.wav", tone())})
    else:
        reply = http.post(route, json=body)
    is_stream = reply.headers["content-type"].startswith("text/event-stream")
    pieces = [each for each in events(reply) if each != "[DONE]"] if is_stream else [reply.text]
    return reply.status_code, [json.loads(piece) for piece in pieces]


def tone():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes((6000 * np.sin(np.arange(16000) / 6)).astype("<i2").tobytes())
    return file.getvalue()


def shape(value, path=""):
    """Yield the path of every field, and also its JSON type unless it is null."""
    yield path, None
    if value is not None:
        yield path, "number" if type(value) in (int, float) else type(value).__name__
    if isinstance(value, list):
        for item in value:
            yield from shape(item, f"{path}[]")
    elif isinstance(value, dict):
        is_table = path.endswith(("top_logprobs[]", "prompt_logprobs[]")) and "token" not in value
        for name, item in value.items():
            yield from shape(item, f"{path}.{'*' if is_table else name}")


def lacking(theirs, ours):
    """Return the outermost fields that they send and we leave out or give another type."""
    paths = {path for path, _ in set(shape(theirs)) - set(shape(ours))}
    inner = tuple(outer + mark for outer in paths for mark in ".[")
    return {path.removeprefix("[].") for path in paths if not path.startswith(inner)}


def last_name(path):
    return path.rpartition(".")[2].removesuffix("[]")


@pytest.mark.parametrize("model", REQUESTS)
def test_replies_have_every_field_of_vllms(ours, model):
    found = []
    with stock(model) as theirs:
        for name, request in REQUESTS[model].items():
            (status, reply), (our_status, our_reply) = (
                send(http, *request) for http in (theirs, ours.http)
            )
            assert status == our_status == (400 if name == "error" else 200), (reply, our_reply)
            kept = {*KEPT, *KEPT_IN.get(name, ())}
            found += [
                f"{name}: {path}"
                for path in sorted(lacking(reply, our_reply))
                if kept.isdisjoint((path, last_name(path)))
            ]
    assert not found, "\n".join(found)


def test_page_on_moving_names_each_difference_that_is_kept():
    page = (ROOT / "docs/start/from-vllm.md").read_text()
    names = {last_name(path) for path in KEPT.union(*KEPT_IN.values())}
    assert {name for name in names if f"`{name}`" not in page} == set()


def test_vllms_benchmark_runs_without_being_told_the_model(ours, tmp_path):
    load = "--num-prompts", 4, "--random-input-len", 16, "--random-output-len", 4, "--ignore-eos"
    saved = "--save-result", "--result-dir", tmp_path, "--result-filename", "result.json"
    command = [VLLM, "bench", "serve", "--base-url", ours.url, *load, *saved]
    run = subprocess.run([*map(str, command)], env=environment(), capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (4, 16)
