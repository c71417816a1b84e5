"""Each kind of tokenizer and chat renderer, served by vLLM."""

import json

import pytest

from tests.support import unusual
from tests.support.models import force
from tests.support.server import Server, require_vllm

pytestmark = pytest.mark.slow

# For each kind: its writer, its flags, the prompt that "Hi" makes, and the id that ends a turn.
KINDS = {
    "tekken": (
        lambda out: unusual.add_weights(unusual.write_tekken(out)),
        [],
        "[INST]Hi[/INST]",
        2,
    ),
    "tekken-beside-json": (
        lambda out: unusual.add_weights(unusual.write_tekken_beside_json(out)),
        [],
        "[INST]Hi[/INST]",
        2,
    ),
    "native-tekken": (
        lambda out: unusual.make_native(unusual.write_tekken(out, "v13")),
        [],
        "[INST]Hi[/INST]",
        2,
    ),
    "native-sentencepiece": (
        lambda out: unusual.make_native(unusual.write_sentencepiece(out)),
        [],
        "[INST] Hi[/INST]",
        2,
    ),
    "sentencepiece": (
        lambda out: unusual.add_weights(unusual.write_sentencepiece(out)),
        [],
        "[INST] Hi[/INST]",
        2,
    ),
    "own-class": (
        lambda out: unusual.add_weights(unusual.write_own_class(out)),
        ["--trust-remote-code"],
        "<|im_start|>user\nHi<|im_end|>",
        unusual.RANKS + 5,
    ),
    "deepseek": (
        lambda out: unusual.add_weights(unusual.write_without_template(out, unusual.DEEPSEEK)),
        ["--tokenizer-mode", "deepseek_v32"],
        "Hi".join(unusual.DEEPSEEK[2:4]),
        unusual.RANKS,
    ),
}
WITH_CALLS = ("tekken", "native-tekken", "native-sentencepiece")
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", "北京"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoint_is_served(kind, tmp_path):
    require_vllm()
    write, flags, prompt, end_id = KINDS[kind]
    with Server(write(tmp_path), *flags, engine="vllm") as server:
        check_chat(server, prompt, end_id)
        check_grammar_and_logprobs(server)
        if kind in WITH_CALLS:
            check_call_and_result(server)


def opening(server, text):
    """Random weights would otherwise start reasoning and never stop."""
    token_id = server.http.post("/tokenize", json={"prompt": text}).json()["tokens"][-1]
    return {"max_tokens": 200, **force(token_id)}


def check_chat(server, prompt, end_id):
    reply = server.chat("Hi", return_token_ids=True, **force(end_id))
    assert (reply.choices[0].finish_reason, reply.choices[0].token_ids) == ("stop", [end_id])
    spelt = server.http.post("/detokenize", json={"tokens": reply.prompt_token_ids}).json()
    assert prompt in spelt["prompt"]


def check_grammar_and_logprobs(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    [choice] = server.chat(
        response_format=response_format, logprobs=True, **opening(server, "{")
    ).choices
    assert json.loads(choice.message.content)["city"] in ("Zürich", "北京")
    spelt = b"".join(bytes(token.bytes) for token in choice.logprobs.content)
    assert choice.message.content.strip().encode() in spelt
    assert choice.finish_reason == "stop"


def check_call_and_result(server):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    messages = [{"role": "user", "content": "Hi"}]
    fields = {"tools": tools, "parallel_tool_calls": False}
    said = (
        server.chat(messages, tool_choice="required", **fields, **opening(server, "[TOOL_CALLS]"))
        .choices[0]
        .message
    )
    [call] = said.tool_calls
    assert json.loads(call.function.arguments)["city"] in ("Zürich", "北京")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    assert server.chat([*messages, said.to_dict(), result], **fields).usage.completion_tokens
