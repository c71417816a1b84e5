"""Requests to `/v1/responses`, and what a scripted model says to them."""

import json

from tests.support.scripted import say
from tests.support.server import events

STRICT = {"X-Endturn-On-Unsupported": "error"}
NO_THOUGHT = "</think>\n\n"


def respond(server, stream, **fields):
    if not stream:
        return server.client.responses.create(model=server.model, **fields)
    with server.client.responses.stream(model=server.model, **fields) as streamed:
        *_, last = streamed
    return last.response


def post(server, headers=None, **body):
    return server.http.post("/v1/responses", json=body, headers=headers)


def streamed(server, **body):
    return [json.loads(event) for event in events(post(server, stream=True, **body))]


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def say_call(name, **arguments):
    return say(NO_THOUGHT + call_text(name, **arguments))
