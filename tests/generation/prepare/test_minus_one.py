"""-1 means what it does on other servers: no limit, no seed, or as much as fits."""

import pytest

from endturn.core.objections import Objections
from endturn.core.params import GenerationParams
from endturn.generation.prepare.prompts import PromptBuilder
from tests.support.models import CAT, DOG, force


@pytest.mark.parametrize("name", ["max_tokens", "max_new_tokens"])
def test_max_tokens_lifts_the_routes_default(transformers_server, name):
    fields = {"max_tokens": None, "stop": " cat" * 17, name: -1, **force(CAT)}
    assert transformers_server.complete(**fields).usage.completion_tokens == 17


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("responses", {"input": "Hi", "max_output_tokens": -1}),
        ("messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": -1}),
    ],
)
def test_max_tokens_on_the_other_dialects(transformers_server, route, body):
    body = {**body, "stop": " cat" * 3, **force(CAT)}
    assert (
        transformers_server.http.post(f"/v1/{route}", json=body).json()["usage"]["output_tokens"]
        == 3
    )


def test_seed_is_no_seed(transformers_server):
    fields = {"seed": -1, "temperature": 2, "allowed_token_ids": list(range(2600, 3600))}
    first, second = (transformers_server.complete(**fields, max_tokens=5) for _ in range(2))
    assert first.choices[0].text != second.choices[0].text


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("length", "fields", "kept"),
    [
        (20, {"max_tokens": 10**6}, 20),
        (20, {"max_tokens": 63}, 20),
        (60, {"max_tokens": -1}, 60),
        (60, {"max_tokens": 10}, 54),
        (99, {"max_tokens": 10}, 54),
        (99, {"max_tokens": 0}, 63),
        (99, {"max_tokens": 10**6}, 32),
        (99, {"max_tokens": -1}, 32),
        (60, {"max_tokens": -1, "min_tokens": 40}, 24),
    ],
)
def test_truncation_leaves_room_for_prompt_and_answer(length, fields, kept, side):
    params = GenerationParams(truncate_prompt_tokens=-1, truncation_side=side, **fields)
    ids = list(range(length))
    built = PromptBuilder(None, None, 100, 64).build(ids, params, Objections("error"), "")
    assert built.ids == (ids[-kept:] if side == "left" else ids[:kept])


def test_truncation_keeps_a_short_prompt_under_a_large_limit(transformers_server):
    fields = {"truncate_prompt_tokens": -1, "max_tokens": 10**5, "stop": " cat", **force(CAT)}
    assert transformers_server.complete([DOG] * 5, **fields).usage.prompt_tokens == 5
