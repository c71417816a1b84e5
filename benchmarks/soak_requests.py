"""The soak test's requests. Each raises on a wrong answer, whatever the model's weights are."""

import json
import re
from contextlib import suppress

import httpx
from jsonschema import Draft202012Validator

from tests.support.models import CAT, DOG, force

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def word(rng):
    return f"w{rng.getrandbits(40):x}"


def messages(rng):
    return [{"role": "user", "content": " ".join(word(rng) for _ in range(rng.randint(1, 12)))}]


def new_schema(rng):
    """Build a schema never sent before, under which even random tokens soon reach the end."""
    values = [
        {"type": "boolean"},
        {"type": "integer", "minimum": 0, "maximum": rng.randint(1, 10**4)},
        {"enum": [word(rng) for _ in range(rng.randint(1, 20))]},
        {"type": "string", "maxLength": rng.randint(1, 60)},
        {"type": "string", "pattern": f"^[a-f]{{1,{rng.randint(1, 9)}}}-{word(rng)}$"},
        {"type": "array", "items": {"type": "null"}, "maxItems": 2},
    ]
    properties = {word(rng): value for value in rng.sample(values, rng.randint(1, 3))}
    return {"type": "object", "properties": properties, "required": list(properties)}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": True}}


def post(http, path, **body):
    reply = http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def events(http, path, **body):
    with http.stream("POST", path, json=body | {"stream": True}) as reply:
        assert reply.status_code == 200, reply.read()
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                yield json.loads(line.removeprefix("data: "))


def forced_text(http, model, rng):
    (token, text), count = rng.choice([(CAT, " cat"), (DOG, " dog")]), rng.randint(1, 40)
    chunks = events(http, TEXT, model=model, prompt=word(rng), max_tokens=count, **force(token))
    answer = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
    assert answer == text * count, answer


def chat_schema(http, model, rng):
    schema = new_schema(rng)
    body = {"messages": messages(rng), "response_format": schema_format(schema), "n": 2}
    for choice in post(http, CHAT, model=model, max_tokens=600, **body)["choices"]:
        Draft202012Validator(schema).validate(json.loads(choice["message"]["content"]))


def responses_schema(http, model, rng):
    schema = new_schema(rng)
    text = {"format": {"type": "json_schema", "name": "s", "schema": schema}}
    body = {"input": messages(rng), "text": text, "max_output_tokens": 600, "store": False}
    stream = events(http, RESPONSES, model=model, **body)
    answer = "".join(e["delta"] for e in stream if e["type"] == "response.output_text.delta")
    Draft202012Validator(schema).validate(json.loads(answer))


def messages_call(http, model, rng):
    tool = {"name": word(rng), "input_schema": new_schema(rng)}
    body = {"tools": [tool], "tool_choice": {"type": "tool", "name": tool["name"]}}
    reply = post(http, MESSAGES, model=model, messages=messages(rng), max_tokens=600, **body)
    [call] = [block for block in reply["content"] if block["type"] == "tool_use"]
    assert call["name"] == tool["name"], call
    Draft202012Validator(tool["input_schema"]).validate(call["input"])


def other_grammar(http, model, rng):
    one, other = word(rng), word(rng)
    pattern = f"{one}|{other}"
    grammar = f'root ::= "{one}" | "{other}"'
    constraint = rng.choice([{"regex": pattern}, {"choice": [one, other]}, {"grammar": grammar}])
    reply = post(http, TEXT, model=model, prompt="a", max_tokens=30, structured_outputs=constraint)
    assert re.fullmatch(pattern, reply["choices"][0]["text"]), reply


def abort_in_mid_stream(http, model, rng):
    body = {"prompt": word(rng), "max_tokens": 4000, "ignore_eos": True, **force(CAT)}
    for chunk, _ in zip(events(http, TEXT, model=model, **body), range(3), strict=False):
        assert re.fullmatch("( cat)+", chunk["choices"][0]["text"]), chunk


def abort_while_compiling(http, model, rng):
    body = {"messages": messages(rng), "response_format": schema_format(new_schema(rng))}
    patience = httpx.Timeout(300, read=rng.uniform(0.005, 0.2))
    with suppress(httpx.ReadTimeout):
        reply = http.post(CHAT, json=body | {"model": model}, timeout=patience)
        assert reply.status_code == 200, reply.text


def bad_input(http, model, rng):
    good = {"model": model, "messages": messages(rng), "max_tokens": 4}
    mistakes = [
        {"temperature": -1},
        {"messages": word(rng)},
        {"response_format": schema_format({"type": word(rng)})},
        {"structured_outputs": {"regex": f"([{word(rng)}"}},
        {"structured_outputs": {"grammar": f"root ::= {word(rng)}"}},
    ]
    bodies = [json.dumps(good)[:-5], *(json.dumps(good | mistake) for mistake in mistakes)]
    reply = http.post(CHAT, content=rng.choice(bodies))
    assert reply.status_code == 400, reply.text


KINDS = [
    *(forced_text, chat_schema, responses_schema, messages_call, other_grammar),
    *(abort_in_mid_stream, abort_while_compiling, bad_input),
]
