"""Requests to `/v1/responses`, and what a scripted model says to them."""

import json

from tests.support.scripted import say
from tests.support.server import events

STRICT = {"X-Endturn-On-Unsupported": "error"}
NO_THOUGHT = "</think>\n\n"
NULL = type(None)
REQUIRED = {
    **dict.fromkeys(("id", "object", "status", "model", "truncation", "service_tier"), str),
    **dict.fromkeys(("created_at", "top_logprobs"), int),
    **dict.fromkeys(("temperature", "top_p", "presence_penalty", "frequency_penalty"), int | float),
    **dict.fromkeys(("parallel_tool_calls", "store", "background"), bool),
    **dict.fromkeys(("output", "tools"), list),
    **dict.fromkeys(("text", "metadata"), dict),
    **dict.fromkeys(("completed_at", "max_output_tokens", "max_tool_calls"), int | NULL),
    **dict.fromkeys(("previous_response_id", "instructions"), str | NULL),
    **dict.fromkeys(("safety_identifier", "prompt_cache_key"), str | NULL),
    **dict.fromkeys(("incomplete_details", "error", "reasoning", "usage"), dict | NULL),
    "tool_choice": str | dict,
}
"""The fields that Open Responses requires of a response, with their types."""


def faults(response):
    return [
        name for name, kind in REQUIRED.items() if not isinstance(response.get(name, ...), kind)
    ]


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
