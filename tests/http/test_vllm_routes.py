"""Each route of `vllm serve` is served, or refused with a reason."""

import re
from types import SimpleNamespace

import pytest
import torch

from endturn.core.errors import RequestError
from endturn.http.routes.vllm_table import BORROWED, REFUSED
from tests.http.test_auth import route_table
from tests.support.models import CAT, DOG
from tests.support.server import refusal, require_vllm

SWITCHES = ("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_ENABLE_COHERE_API")


def vllms_routes(pooling_task):
    """Yield the routes of a server with every task and every switch. A WebSocket opens by GET."""
    from vllm.config import ProfilerConfig
    from vllm.entrypoints.launchers.app import build_app
    from vllm.tasks import GENERATION_TASKS, POOLING_TASKS

    from endturn.engines.vllm.private.server_app import arguments

    args = arguments({"profiler_config": ProfilerConfig(profiler="cuda"), "tokens_only": True})
    vars(args).update({name: True for name in vars(args) if name.startswith("enable_")})
    args.enable_fault_tolerance, args.enable_offline_docs = True, False
    model = SimpleNamespace(
        get_pooling_task=lambda _: pooling_task,
        hf_config=SimpleNamespace(num_labels=1),
        enable_sleep_mode=True,
    )
    for route in build_app(args, (*GENERATION_TASKS, *POOLING_TASKS), model).routes:
        for method in set(getattr(route, "methods", None) or ["GET"]) - {"HEAD"}:
            yield method, re.sub(r"\{.*\}", "m", route.path)


def test_every_route_of_vllms_is_served_or_refused_with_a_reason(monkeypatch, caplog):
    require_vllm()
    for name in SWITCHES:
        monkeypatch.setenv(name, "1")
    with caplog.at_level("WARNING"):  # This restores the level that SageMaker's library sets.
        theirs = {route for task in ("embed", "token_embed") for route in vllms_routes(task)}
    samples = ("/sleep", "/classify", "/start_profile", "/v1/realtime", "/tokenizer_info")
    assert {path for _, path in theirs} >= {*samples, "/v1/load_lora_adapter", "/v2/embed"}
    assert theirs - set(route_table()) == set()


def test_refused_route_gives_its_reason(transformers_server):
    for path, reason in REFUSED.items():
        reply = transformers_server.http.post(path, json={})
        assert (reply.status_code, reply.json()["error"]["message"].endswith(reason)) == (404, True)


def test_borrowed_route_names_the_engine_that_it_needs(transformers_server):
    for route in BORROWED:
        reply = transformers_server.http.request(route.method, route.path, json={})
        assert (refusal(reply)[:2], "--engine vllm" in reply.text) == (
            (400, "unsupported_route"),
            True,
        )


def test_route_whose_switch_is_off_names_it(vllm_server):
    for route in (route for route in BORROWED if route.switches):
        reply = vllm_server.http.request(route.method, route.path)
        assert refusal(reply) == (404, "route_not_found", None)
        assert all(switch in reply.text for switch in route.switches)


def test_chat_model_is_told_that_it_cannot_classify(vllm_server):
    reply = vllm_server.http.post("/classify", json={"input": "Hi"})
    assert (reply.status_code, "cannot classify texts" in reply.text) == (400, True)


def test_generative_scores_are_the_models_own_probabilities(vllm_server, reference, tokenizer):
    items = [" purrs is a", " barks is a"]
    body = {"query": "A pet that", "items": items, "label_token_ids": [CAT, DOG], "team": "a"}
    reply = vllm_server.http.post("/generative_scoring", json=body)
    assert reply.headers["x-endturn-ignored"] == "team"
    for item, result in zip(items, reply.json()["data"], strict=True):
        logits = reference(torch.tensor([tokenizer.encode("A pet that" + item)])).logits[0, -1]
        assert result["score"] == pytest.approx(logits[[CAT, DOG]].softmax(0)[0].item(), abs=1e-3)


def test_id_that_only_the_tokenizer_has_passes_only_in_place_of_media():
    require_vllm()
    from vllm.multimodal.inputs import PlaceholderRange

    from endturn.engines.vllm.handlers import check_vocabulary

    image = {"mm_placeholders": {"image": [PlaceholderRange(offset=1, length=2)]}}
    check_vocabulary({"prompt_token_ids": [9, 10, 10, 9], **image}, 10)
    for prompt in ({"prompt_token_ids": [9, 10]}, {"prompt_token_ids": [9, 10, 10, 10], **image}):
        with pytest.raises(RequestError, match="0 to 9"):
            check_vocabulary(prompt, 10)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"items": 5}, (400, "invalid_value", "items")),
        ({"label_token_ids": None}, (400, "invalid_value", "label_token_ids")),
        ({"item_frist": True}, (400, "unknown_parameter", "item_frist")),
        ({"chat_template": "{{ 1 }}"}, (400, "unsupported_parameter", "chat_template")),
        ({"priority": 3}, (400, "unsupported_parameter", "priority")),
        ({"items": ["a"] * 3000}, (400, "limit_exceeded", "items")),
        ({"items": [{"role": "user"}] * 3000}, (400, "limit_exceeded", "items")),
        ({"query": " cat" * 50_000}, (400, "context_length_exceeded", "query")),
        ({"items": ["a", " cat" * 50_000]}, (400, "context_length_exceeded", "items[1]")),
        ({"add_special_tokens": "no"}, (400, "invalid_value", "add_special_tokens")),
        ({"items": [[10**8]]}, (400, "invalid_value", None)),
        ({"items": [[-1]]}, (400, "invalid_value", None)),
        ({"model": "other"}, (404, "model_not_found", "model")),
    ],
)
def test_bad_borrowed_request_is_refused_in_our_shape_and_harms_nobody(
    vllm_server, fields, expected
):
    body = {"query": [CAT], "items": [[DOG]], "label_token_ids": [CAT, DOG]}
    assert refusal(vllm_server.http.post("/generative_scoring", json=body | fields)) == expected
    assert vllm_server.post_chat().status_code == 200
