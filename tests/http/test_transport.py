"""What ordinary HTTP clients do: upgrades, compressed bodies and slow reading."""

import gzip
import http.client
import json
import socket
import time

import httpx
import pytest

from tests.http.load import long_stream
from tests.support.server import refusal

BODY = json.dumps({"prompt": "Red fox", "max_tokens": 1, "echo": True}).encode()
H2C = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}


def text_of(reply):
    return json.loads(reply)["choices"][0]["text"]


def raw_request(server, headers, body=BODY):
    headers = {**headers, **server.headers, "Content-Length": len(body)}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST /v1/completions HTTP/1.1\r\n{head}\r\n".encode() + body


@pytest.mark.parametrize("body", [BODY, [BODY[:9], BODY[9:]]], ids=["whole", "chunked"])
def test_offer_of_an_upgrade_is_declined_and_the_body_kept(guarded, body):
    url = httpx.URL(guarded.url)
    link = http.client.HTTPConnection(url.host, url.port, timeout=60)
    for _ in range(2):  # The connection stays usable.
        link.request("POST", "/v1/completions", body, H2C | guarded.headers)
        assert text_of(link.getresponse().read()).startswith("Red fox")
    link.close()


def test_upgrade_offered_in_one_packet_with_the_body_and_another_request(guarded):
    last = H2C | {"Connection": "upgrade, close"}
    with guarded.connect() as link:
        link.sendall(raw_request(guarded, H2C) + raw_request(guarded, last))
        assert link.makefile("rb").read().count(b'"Red fox') == 2


def test_stream_that_is_pipelined_behind_a_whole_reply_has_one_head_before_its_events(guarded):
    streamed = json.dumps(json.loads(BODY) | {"stream": True}).encode()
    last = raw_request(guarded, {"Connection": "close"}, streamed)
    with guarded.connect() as link:
        link.sendall(raw_request(guarded, {}) + last)
        _, whole, stream = link.makefile("rb").read().split(b"HTTP/1.1 200 OK")
    assert text_of(whole.partition(b"\r\n\r\n")[2]).startswith("Red fox")
    assert b"Red fox" in stream


@pytest.mark.parametrize("encoding", ["gzip", "GZIP", "x-gzip"])
def test_gzip_body_is_read(guarded, encoding):
    packed = gzip.compress(BODY[:9]) + gzip.compress(BODY[9:])
    reply = guarded.http.post(
        "/v1/completions", content=packed, headers={"Content-Encoding": encoding}
    )
    assert text_of(reply.text).startswith("Red fox")


@pytest.mark.parametrize(
    ("encoding", "content", "expected"),
    [
        ("gzip", lambda: gzip.compress(b" " * 2**26, 1), (413, "limit_exceeded", None)),
        ("gzip", lambda: gzip.compress(BODY)[:-9], (400, "invalid_value", "Content-Encoding")),
        ("gzip", lambda: BODY, (400, "invalid_value", "Content-Encoding")),
        ("br", lambda: BODY, (415, "unsupported_encoding", "Content-Encoding")),
    ],
)
def test_body_that_cannot_be_inflated_is_refused(guarded, encoding, content, expected):
    headers = {"Content-Encoding": encoding}
    reply = guarded.http.post("/v1/completions", content=content(), headers=headers)
    assert refusal(reply) == expected


@pytest.mark.slow
def test_reader_that_is_slower_than_the_model_gets_its_whole_stream(guarded):
    body = json.dumps(long_stream(300) | {"n": 16, "logprobs": 20}).encode()
    url, data = httpx.URL(guarded.url), b""
    with socket.socket() as link:
        # The buffers of a distant link.
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16384)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
        link.connect((url.host, url.port))
        link.sendall(raw_request(guarded, {"Connection": "close"}, body))
        for _ in range(300):
            data += link.recv(2048)
            time.sleep(0.05)
        data += link.makefile("rb").read()
    assert b"[DONE]" in data
