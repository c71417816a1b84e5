"""Constraints on checkpoints whose markers are special tokens, with one layer of random weights."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.support.server import Server
from tests.support.shared import SHARED, materialize, needs_shared

pytestmark = [pytest.mark.slow, needs_shared]

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
CALL_MARKERS = {
    "gpt-oss": ["<|channel|>", "<|constrain|>", "<|message|>"],
    "gemma4": ["<|tool_call>", '<|"|>', '<|"|>', "<tool_call|>"],
    "mistral-nemo": ["[TOOL_CALLS]"],
    "granite3.3": ["<|tool_call|>"],
}
REASONING_MARKERS = {
    "gpt-oss": ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>"],
    "gemma4": ["<|channel>", "<channel|>"],
}


def write_checkpoint(name, folder):
    case = json.loads((SHARED / "stop-tokens" / name / "case.json").read_bytes())
    config = AutoConfig.for_model(
        "llama",
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=1,
        tie_word_embeddings=True,
        vocab_size=case["vocab_size"],
        eos_token_id=[case["tokens"][token]["id"] for token in case["must_stop"]],
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(materialize(name, folder))
    return folder


def ask(server, markers, preferences, **fields):
    """The reply of a model that writes a marker wherever it may, and else closes what is open."""
    tokenizer = AutoTokenizer.from_pretrained(server.model)
    appeal = dict.fromkeys(markers, 80) | {'"': 60, "}": 50, "]": 40} | preferences
    bias = {tokenizer.convert_tokens_to_ids(token): value for token, value in appeal.items()}
    [choice] = server.chat(logit_bias=bias, return_token_ids=True, max_tokens=200, **fields).choices
    tokens = tokenizer.convert_ids_to_tokens(choice.token_ids)
    assert [token for token in tokens if token in markers] == markers
    return choice.message


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
@pytest.mark.parametrize("name", CALL_MARKERS)
def test_markers_are_written_as_special_tokens_and_stay_out_of_strings(name, engine, tmp_path):
    with Server(write_checkpoint(name, tmp_path), engine=engine) as server:
        markers = CALL_MARKERS[name]
        [call] = ask(
            server,
            markers,
            {"c": 30},  # For gpt-oss, the channel "commentary".
            tools=[{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
            tool_choice="required",
            parallel_tool_calls=False,
        ).tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"a": ""})

        if markers := REASONING_MARKERS.get(name):
            answer = ask(
                server,
                markers,
                {"<|end|>" if name == "gpt-oss" else "<channel|>": 100, "a": 30},
                response_format={
                    "type": "json_schema",
                    "json_schema": {"name": "s", "schema": SCHEMA},
                },
                chat_template_kwargs={"enable_thinking": True} if name == "gemma4" else {},
            )
            assert json.loads(answer.content) == {"a": ""}
