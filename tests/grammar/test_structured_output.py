"""Constrained answers, on real weights."""

import json
import re
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from tests.support.models import CAT, force
from tests.support.server import refusal

NEWLINE = 198
UNIQUE = {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True}


class Place(BaseModel):
    country: Literal["France", "Spain"]


class City(BaseModel):
    """A city."""

    name: Literal["Paris", "Madrid"] = Field(description="Its name", examples=["Paris"])
    place: Place
    big: bool | None = None


def schema_format(schema, **extra):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, **extra}}


def test_sdk_parses_a_nested_model(server):
    reply = server.client.chat.completions.parse(
        model=server.model,
        messages=[{"role": "user", "content": "Describe Paris as JSON."}],
        response_format=City,
        temperature=0,
    )
    assert reply.choices[0].message.parsed.name == "Paris"
    assert isinstance(reply.choices[0].message.parsed.place, Place)


def test_json_object_gives_an_object(server):
    fields = {"response_format": {"type": "json_object"}, "max_tokens": 60}
    [choice] = server.chat('Write {"a": 1} and nothing else.', **fields).choices
    assert isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[0-9]{3}-[a-c]"}, r"[0-9]{3}-[a-c]"),
        ({"choice": ['say "yes"', "no\\way"]}, r'say "yes"|no\\way'),
        ({"grammar": 'root ::= "x" ("y" | "z")'}, "x[yz]"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_answer_fits_its_constraint_and_ends(server, constraint, pattern):
    [choice] = server.chat(structured_outputs=constraint, max_tokens=20).choices
    assert re.fullmatch(pattern, choice.message.content)
    assert choice.finish_reason == "stop"


@pytest.mark.slow
def test_model_that_only_wants_newlines_still_finishes(server):
    schema = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"]}
    reply = server.chat(response_format=schema_format(schema), max_tokens=120, **force(NEWLINE))
    assert json.loads(reply.choices[0].message.content) == {"a": None}


@pytest.mark.parametrize(
    "schema", [{"type": "text"}, {"type": "string", "pattern": "(["}, {"$ref": "#/$defs/missing"}]
)
def test_invalid_schema_is_refused_before_a_stream_starts(server, schema):
    status, _, param = refusal(server.post_chat(response_format=schema_format(schema), stream=True))
    assert (status, param) == (400, "response_format")


def test_unenforceable_constraint_is_refused_when_strict_and_otherwise_named(server):
    strict = server.post_chat(response_format=schema_format(UNIQUE, strict=True))
    assert refusal(strict) == (400, "unsupported_parameter", "response_format")
    assert "uniqueItems" in strict.json()["error"]["message"]
    lenient = server.post_chat(response_format=schema_format(UNIQUE))
    assert lenient.headers["x-endturn-ignored"] == "response_format.uniqueItems"


def test_bans_that_leave_a_grammar_no_token_are_an_error_not_an_answer(server, tokenizer):
    fields = {"structured_outputs": {"regex": "7"}, "bad_token_ids": tokenizer.encode("7")}
    assert refusal(server.post_chat(temperature=0, **fields))[:2] == (400, "no_legal_token")
    assert server.chat(max_tokens=1, **force(CAT)).choices[0].message.content == " cat"


def test_grammar_that_turns_slow_is_ended_and_others_go_on(server, tokenizer):
    # A walk at random does not find the way in, so this passes its trial.
    [word] = tokenizer.encode(" elephant")
    slow = 'root ::= [^ ] [^!]* "!!!!" | " elephant" word+ "."\nword ::= [a-zA-Z ]+ ","?'
    reply = server.post_chat(structured_outputs={"grammar": slow}, max_tokens=60, **force(word))
    assert refusal(reply) == (400, "limit_exceeded", None)
    assert "--max-grammar-ms-per-token" in reply.json()["error"]["message"]
    [choice] = server.chat(structured_outputs={"choice": ["yes"]}).choices
    assert choice.message.content == "yes"
