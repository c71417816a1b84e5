"""What the Open Responses specification asks of a server over HTTP."""

import pytest

from tests.dialects.responses.asking import NO_THOUGHT, faults, post, say_call, streamed
from tests.dialects.weather import RESPONSES_TOOL, SCHEMA
from tests.support.images import VISION, data_url, png
from tests.support.openapi import violations
from tests.support.scripted import say
from tests.support.server import Server, refusal
from tests.support.shared import needs_shared

HI = say(NO_THOUGHT + "Hi.")
CAPITAL = "What is the capital of France?"


def message(role, content, **fields):
    return {"type": "message", "role": role, "content": content, **fields}


def assert_completed(response):
    assert (faults(response), response["status"]) == ([], "completed")
    assert response["output"]
    assert response["completed_at"] >= response["created_at"]


@pytest.mark.parametrize(
    "before",
    [
        [],
        [message("system", "Answer in one sentence.")],
        [message("user", "I am Ada."), message("assistant", "Hello, Ada.")],
        [
            message("assistant", "I will wait for a question.", phase="commentary"),
            message("assistant", "Ask me.", phase="final_answer"),
        ],
    ],
    ids=["alone", "system", "turns", "phases"],
)
def test_text_response_is_whole(transformers_server, before):
    reply = post(transformers_server, input=[*before, message("user", CAPITAL)], temperature=0)
    assert_completed(reply.json())
    assert "x-endturn-ignored" not in reply.headers


def test_every_event_has_a_whole_response(transformers_server):
    events = streamed(transformers_server, input=[message("user", CAPITAL)], temperature=0)
    responses = [event["response"] for event in events if "response" in event]
    assert [faults(response) for response in responses] == [[], [], []]
    assert [response["completed_at"] for response in responses[:2]] == [None, None]
    assert_completed(responses[-1])


def test_call_comes_with_its_tool(scripted):
    asked = message("user", say_call("get_weather", city="Paris"))
    response = post(scripted, input=[asked], tools=[RESPONSES_TOOL]).json()
    assert_completed(response)
    assert response["output"][-1]["type"] == "function_call"
    assert response["tools"][0].keys() >= {"type", "name", "description", "parameters", "strict"}


@pytest.mark.slow
def test_image_is_answered():
    image = {"type": "input_image", "image_url": data_url(png("red"))}
    question = {"type": "input_text", "text": "What colour is this image? One word."}
    asked = message("user", [image, question])
    with Server(VISION, "--max-model-len", 2048) as server:
        response = post(server, input=[asked], temperature=0)
    assert_completed(response.json())
    assert "red" in response.json()["output"][0]["content"][0]["text"].lower()


def test_fields_repeat_the_request_or_give_the_default(transformers_server, scripted):
    asked = {
        "frequency_penalty": 0.5,
        "presence_penalty": 0.25,
        "top_logprobs": 2,
        "max_tool_calls": 3,
        "prompt_cache_key": "key",
        "safety_identifier": "someone",
        "truncation": "auto",
        "user": "ada",
    }
    short = {"input": "Hi", "max_output_tokens": 1}
    response = post(transformers_server, **short, **asked, service_tier="flex").json()
    assert {name: response[name] for name in asked} == asked
    assert (response["service_tier"], response["completed_at"]) == ("default", None)

    format = {"type": "json_schema", "name": "a", "description": "", "schema": SCHEMA}
    text = {"format": format | {"strict": True}, "verbosity": "low"}
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    items = [update, message("user", HI)]
    response = post(scripted, input=items, text=text, reasoning={"effort": "low"}).json()
    assert (response["text"], response["reasoning"]["effort"]) == (text, "high")

    response = post(scripted, input=HI, prompt_cache_key=5).json()
    assert (response["text"], response["truncation"]) == ({"format": {"type": "text"}}, "disabled")
    assert (response["background"], response["prompt_cache_key"]) == (False, None)


# The SDK's type for the output lacks the user messages that OpenAI's schema allows there.
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_compacted_conversation_goes_on_without_the_store(scripted):
    # The summary is itself a script, so the next answer shows that the model saw it.
    asked = message("user", say(NO_THOUGHT + say(NO_THOUGHT + "Seen.")))
    items = [message("developer", "Be brief."), message("assistant", "Hello."), asked]
    compacted = scripted.client.responses.compact(
        model=scripted.model, input=items, prompt_cache_key="a"
    )
    assert (compacted.object, compacted.usage.output_tokens > 0) == ("response.compaction", True)
    kinds = [getattr(item, "role", item.type) for item in compacted.output]
    assert kinds == ["developer", "user", "compaction"]
    after = scripted.client.responses.create(input=compacted.output, store=False)
    assert after.output_text == "Seen."
    assert scripted.http.get(f"/v1/responses/{compacted.id}").status_code == 404


@needs_shared
def test_compaction_takes_codexs_fields_and_fits_openais_schema(scripted):
    first = post(scripted, input=HI).json()
    codex = {"tools": [RESPONSES_TOOL], "parallel_tool_calls": False, "instructions": "Be brief."}
    body = {"model": scripted.model, "previous_response_id": first["id"], **codex}
    reply = scripted.http.post("/v1/responses/compact", json=body)
    assert violations("CompactResource", reply.json()) == []
    assert "x-endturn-ignored" not in reply.headers


def test_real_model_writes_the_summary_and_a_cut_one_says_so(transformers_server):
    body = {"model": transformers_server.model, "input": CAPITAL, "max_output_tokens": 4}
    compacted = transformers_server.http.post("/v1/responses/compact", json=body).json()
    assert (compacted["output"][-1]["type"], compacted["status"]) == ("compaction", "incomplete")


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"model": None}, "missing_parameter", "model"),
        ({"stream": True}, "invalid_value", "stream"),
        ({"input": None}, "missing_parameter", "input"),
        ({"input": say("Only a thought.")}, "no_summary", None),
    ],
)
def test_compaction_that_cannot_be_made_is_refused(scripted, fields, code, param):
    body = {"model": scripted.model, "input": HI, **fields}
    assert refusal(scripted.http.post("/v1/responses/compact", json=body)) == (400, code, param)


@pytest.mark.parametrize(("status", "continues"), [("incomplete", True), ("completed", False)])
def test_unfinished_answer_is_continued_as_in_vllm(scripted, status, continues):
    items = [message("user", HI), message("assistant", "It is", status=status)]
    prompt = scripted.http.post("/v1/responses/explain", json={"input": items}).json()["prompt"]
    assert prompt.endswith("It is") == continues
