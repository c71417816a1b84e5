"""A model that was trained to call tools completes an agent's loop through each SDK, unforced."""

import json
import re

import anthropic
import pytest

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_temperature", "description": "Get the current temperature in a city."}
# The model can know these only from the tool's results.
DEGREES = {"Paris": "17", "Tokyo": "29"}
QUESTIONS = ("What is the temperature in Paris?", "What is the temperature in Tokyo?")
MAX_TOKENS = 48


def run(name, arguments):
    """Run the tool as an agent would, which fails on any call that is not sound."""
    assert (name, list(arguments)) == (FUNCTION["name"], ["city"])
    return json.dumps({"celsius": int(DEGREES[arguments["city"]])})


def over_chat(server, history, stream):
    """Take one turn and add it to the history with its results. Return its text and its calls."""
    sdk = server.client.chat.completions
    tools = [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}]
    fields = {"model": server.model, "messages": history, "tools": tools, "temperature": 0}
    if stream:
        with sdk.stream(**fields, max_tokens=MAX_TOKENS) as events:
            [choice] = events.get_final_completion().choices
    else:
        [choice] = sdk.create(**fields, max_tokens=MAX_TOKENS).choices
    history.append(choice.message)
    calls = []
    for call in choice.message.tool_calls or ():
        calls.append(json.loads(call.function.arguments))
        output = run(call.function.name, calls[-1])
        history.append({"role": "tool", "tool_call_id": call.id, "content": output})
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    return choice.message.content or "", calls


def over_responses(server, history, stream):
    sdk = server.client.responses
    tools = [{"type": "function", "parameters": SCHEMA, "strict": False, **FUNCTION}]
    fields = {"model": server.model, "input": history, "tools": tools, "temperature": 0}
    if stream:
        with sdk.stream(**fields, max_output_tokens=MAX_TOKENS) as events:
            response = events.get_final_response()
    else:
        response = sdk.create(**fields, max_output_tokens=MAX_TOKENS)
    history += response.output
    calls = []
    for call in (item for item in response.output if item.type == "function_call"):
        calls.append(json.loads(call.arguments))
        output = run(call.name, calls[-1])
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
    assert response.status == "completed"
    return response.output_text, calls


def over_messages(server, history, stream):
    fields = {"model": server.model, "messages": history, "max_tokens": MAX_TOKENS}
    fields |= {"tools": [FUNCTION | {"input_schema": SCHEMA}], "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        if stream:
            with client.messages.stream(**fields) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**fields)
    history.append({"role": "assistant", "content": message.content})
    calls = [block for block in message.content if block.type == "tool_use"]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": run(call.name, call.input)}
        for call in calls
    ]
    history += [{"role": "user", "content": results}] if results else []
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    text = "".join(block.text for block in message.content if block.type == "text")
    return text, [call.input for call in calls]


@pytest.mark.parametrize(
    "take_turn",
    [
        over_chat,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (over_responses, over_messages)),
    ],
)
def test_the_model_calls_a_tool_and_answers_from_its_result_twice_in_a_row(granite, take_turn):
    """The first call and answer are streamed, and the second ones are whole."""
    history = []
    for question, city, stream in zip(QUESTIONS, DEGREES, (True, False), strict=True):
        history.append({"role": "user", "content": question})
        text, calls = take_turn(granite, history, stream)
        assert (calls, "tool_call" in text) == ([{"city": city}], False)
        text, calls = take_turn(granite, history, stream)
        assert (calls, DEGREES[city] in text) == ([], True), text


def ask_to_set(server, degrees, **fields):
    schema = {"type": "integer", "minimum": 10, "maximum": 30}
    parameters = {"type": "object", "properties": {"degrees": schema}, "required": ["degrees"]}
    function = {"name": "set_heating", "description": "Set the heating.", "parameters": parameters}
    body = {"messages": [{"role": "user", "content": f"Set the heating to {degrees} degrees."}]}
    body |= {"tools": [{"type": "function", "function": function}], "max_tokens": MAX_TOKENS}
    before = server.metric("endturn_tool_call_corrections_total", 0)
    reply = server.post_chat(**body, temperature=0, return_token_ids=True, **fields).json()
    return reply, server.metric("endturn_tool_call_corrections_total", 0) - before


def test_the_model_corrects_a_value_that_breaks_the_schema(granite):
    reply, corrections = ask_to_set(granite, 45, logprobs=True)
    [choice] = reply["choices"]
    [call] = choice["message"]["tool_calls"]
    assert 10 <= json.loads(call["function"]["arguments"])["degrees"] <= 30
    assert (corrections, choice["finish_reason"]) == (1, "tool_calls")
    scored = choice["logprobs"]["content"]
    assert reply["usage"]["completion_tokens"] == len(choice["token_ids"]) == len(scored)
    assert "45" not in "".join(token["token"] for token in scored)


@pytest.mark.slow
def test_a_valid_call_is_what_the_model_writes_unwatched(granite):
    reply, corrections = ask_to_set(granite, 21)
    free = granite.complete(reply["prompt_token_ids"], max_tokens=MAX_TOKENS, return_token_ids=True)
    assert (reply["choices"][0]["token_ids"], corrections) == (free.choices[0].token_ids, 0)


def second_turn(server, question, **fields):
    """Ask after a turn that had the same tools. Return the reply, and the share that was cached."""
    clock = {"name": "get_time", "description": "Get the current time in a city."}
    tools = [
        {"type": "function", "function": f | {"parameters": SCHEMA}} for f in (FUNCTION, clock)
    ]
    history = [{"role": "user", "content": "Hello."}]
    first = server.chat(history, tools=tools, max_tokens=1)
    history += {"role": "assistant", "content": "Hello!"}, {"role": "user", "content": question}
    reply = server.chat(history, tools=tools, max_tokens=32, **fields)
    cached = reply.usage.prompt_tokens_details.cached_tokens
    return reply.choices[0].message, cached / first.usage.prompt_tokens


def test_the_model_answers_in_words_under_none_and_keeps_its_cache(granite):
    message, cached = second_turn(granite, QUESTIONS[0], tool_choice="none")
    assert not message.tool_calls
    assert re.fullmatch(r"[^<{]{10,}", message.content), message.content
    assert cached > 0.5  # vLLM caches whole blocks only.


@pytest.mark.slow
def test_the_model_calls_only_an_allowed_tool_and_keeps_its_cache(granite):
    allowed = {"tools": [{"type": "function", "function": {"name": "get_time"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    message, cached = second_turn(granite, QUESTIONS[0], tool_choice=choice)
    assert [call.function.name for call in message.tool_calls] == ["get_time"]
    assert cached > 0.5


@pytest.mark.slow
def test_the_model_calls_a_tool_that_its_search_found_and_keeps_its_cache(granite):
    query = {"type": "object", "properties": {"query": {"type": "string"}}}
    search = {"name": "find_tools", "description": "Find more tools.", "input_schema": query}
    body = {"tools": [search, FUNCTION | {"input_schema": SCHEMA, "defer_loading": True}]}
    body |= {"messages": [{"role": "user", "content": QUESTIONS[0]}], "temperature": 0}
    first = granite.http.post("/v1/messages", json=body | {"max_tokens": 1}).json()["usage"]
    use = {"type": "tool_use", "id": "c", "name": "find_tools", "input": {"query": "temperature"}}
    found = [{"type": "tool_reference", "tool_name": FUNCTION["name"]}]
    result = {"type": "tool_result", "tool_use_id": "c", "content": found}
    body["messages"] += (
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result]},
    )
    reply = granite.http.post("/v1/messages", json=body | {"max_tokens": MAX_TOKENS}).json()
    calls = [(each.get("name"), each.get("input")) for each in reply["content"]]
    assert calls == [(FUNCTION["name"], {"city": "Paris"})], reply["content"]
    earlier = first["input_tokens"] + first["cache_read_input_tokens"]
    assert reply["usage"]["cache_read_input_tokens"] > earlier / 2
