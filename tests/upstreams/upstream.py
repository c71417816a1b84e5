"""An upstream that records what it is sent, and answers as a test tells it to."""

import json
import select
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.server import Server

KEY = "sk-upstream-0123456789"
BREAK, HANG = object(), object()
"""Markers among a stream's events: drop the connection, or wait until the client drops it."""


@dataclass(frozen=True)
class Status:
    code: int
    message: str = "It went wrong."
    headers: dict = field(default_factory=dict)
    details: dict = field(default_factory=dict)


@dataclass
class Received:
    path: str
    headers: object
    body: dict
    abandoned: threading.Event = field(default_factory=threading.Event)


def piece(finish=None, index=0, stop_reason=None, logprobs=None, **delta):
    choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
    return {"choices": [choice | {"stop_reason": stop_reason}]}


def openai_stream(*pieces):
    usage = {
        "prompt_tokens": 7,
        "completion_tokens": 3,
        "prompt_tokens_details": {"cached_tokens": 4},
    }
    return [*pieces, {"choices": [], "usage": usage}, "[DONE]"]


def block(index, start, *deltas):
    return [
        {"type": "content_block_start", "index": index, "content_block": start},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index},
    ]


def anthropic_stream(*events, stop_reason="end_turn", stop_sequence=None):
    usage = {"input_tokens": 2, "cache_read_input_tokens": 4, "cache_creation_input_tokens": 1}
    ending = {"stop_reason": stop_reason, "stop_sequence": stop_sequence}
    return [
        {"type": "message_start", "message": {"usage": usage | {"output_tokens": 1}}},
        {"type": "ping"},
        *events,
        {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 3}},
        {"type": "message_stop"},
    ]


def answer(path, text="Hello", choices=1):
    """A whole stream in the route's format, whose first four events finish nothing."""
    if path.endswith("messages"):
        deltas = [{"type": "text_delta", "text": character} for character in text]
        return anthropic_stream(*block(0, {"type": "text", "text": ""}, *deltas))
    pieces = [(i, character, None) for character in text for i in range(choices)]
    pieces += [(i, "", "stop") for i in range(choices)]
    if path.endswith("chat/completions"):
        return openai_stream(*(piece(finish, i, content=c) for i, c, finish in pieces))
    return openai_stream(
        *({"choices": [{"index": i, "text": c, "finish_reason": f}]} for i, c, f in pieces)
    )


class MockUpstream(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received = []
        self.script = deque()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def will(self, *replies):
        """Queue answers, each a `Status` or a list of events. Later requests get a hello."""
        self.script.extend(replies)

    @property
    def body(self):
        return self.received[-1].body


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._send_json(200, {"data": [{"id": "large"}, {"id": "small"}]}, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.received.append(received := Received(self.path, self.headers, body))
        if self.server.script:
            reply = self.server.script.popleft()
        else:
            prompts = len(body["prompt"]) if _is_batch(body.get("prompt")) else 1
            reply = answer(self.path, choices=prompts * body.get("n", 1))
        if isinstance(reply, Status):
            error = {"message": reply.message, **reply.details}
            self._send_json(reply.code, {"error": error}, reply.headers)
        else:
            with suppress(ConnectionError):
                self._stream(reply, received)

    def _send_json(self, status, value, headers):
        content = json.dumps(value).encode()
        self._send_head(status, {"content-length": len(content), **headers})
        self.wfile.write(content)

    def _stream(self, events, received):
        self._send_head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for event in events:
            if isinstance(event, threading.Event):  # The test says when to go on.
                event.wait(60)
                continue
            if event is HANG and select.select([self.connection], [], [], 60)[0]:
                received.abandoned.set()
            if event in (BREAK, HANG):
                return
            text = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
            data = f"data: {text}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def _send_head(self, status, headers):
        self.send_response(status)
        for name, value in {"connection": "close", **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def _is_batch(prompt):
    return isinstance(prompt, list) and not isinstance(prompt[0], int)


def relay(model, url, *flags, engine="remote"):
    keys = {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
    return Server(model, "--engine", engine, "--base-url", url, *flags, engine=engine, env=keys)
