"""Measure the API process's CPU per streamed token when tools are offered, and inside a call."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import conversation, servers
from benchmarks.rounds import compare, in_turns, report
from tests.support.models import CAT, VOCAB_SIZE, force, with_tools_template, write_tiny

FLAGS = (*servers.ON_VLLM, "--max-model-len", 4096, *servers.WITH_TOOLS)
OPENING = ("<tool_call>", '\n{"name": "tool_0", "arguments": {"path": "')
STREAMS = {"requests": 64, "clients": 64, "tokens": 256}
TOOLS = conversation.chat([])["tools"][:2]


def write_caller(folder):
    """Write a model that opens a tool call and never closes it. Each token decides the next."""
    write_tiny(folder, vocab_size=VOCAB_SIZE + len(OPENING), tie_word_embeddings=False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(OPENING))
    chain = [*tokenizer.convert_tokens_to_ids(list(OPENING)), CAT]
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    [layer], states = model.model.layers, torch.eye(model.config.hidden_size)
    for linear in layer.self_attn.o_proj, layer.mlp.down_proj, model.lm_head:
        linear.weight.zero_()
    model.model.embed_tokens.weight[:] = states[0]
    for i, token_id in enumerate(chain):
        model.lm_head.weight[token_id] = states[i]
        model.model.embed_tokens.weight[token_id] = states[min(i + 1, len(chain) - 1)]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return with_tools_template(folder)


def main():
    with tempfile.TemporaryDirectory() as folder:
        model, env = write_caller(Path(folder)), servers.ONE_CORE
        ours = (model, "--engine", "vllm", *FLAGS, "--max-stream-delay-ms", 0)
        contenders = {
            "endturn": servers.endturn(*ours, **env),
            "vLLM": servers.stock_vllm(model, *FLAGS, **env),
        }
        with servers.side_by_side(contenders) as targets:
            for title, fields in (
                ("no tools", force(CAT)),
                ("tools offered", {"tools": TOOLS, **force(CAT)}),
                ("arguments", {"tools": TOOLS}),
            ):
                runs = in_turns(targets, 3, **STREAMS, **fields)
                report(f"{title}: us_per_token", compare(runs, "us_per_token", "endturn"))
                report(f"{title}: events_per_token", compare(runs, "events_per_token", "endturn"))


if __name__ == "__main__":
    main()
