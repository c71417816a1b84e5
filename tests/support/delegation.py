"""Checkpoints with real templates, whose replies vLLM's parsers read."""

import json
import runpy

from endturn.core.conversation import Tool
from endturn.generation.decode.detokenizer import Detokenizer
from endturn.generation.decode.parsing import ReplyParser
from endturn.model.chat.samples import user
from endturn.model.tokenizer.codec import Codec
from tests.support.parsing import calls_in
from tests.support.shared import SHARED

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
PROPERTIES = {
    "save_note": {
        "text": TEXT,
        "count": NUMBER,
        "urgent": {"type": "boolean"},
        "meta": {"type": "object"},
    },
    "find_city": {"city": TEXT, "zip": TEXT},
}
TOOLS = [
    Tool(name, "A tool.", {"type": "object", "properties": properties, "required": [*properties]})
    for name, properties in PROPERTIES.items()
]
PARSERS = {
    "deepseek-v3.2": ("deepseek_v32", "deepseek_v4"),
    "hunyuan-a13b": ("hunyuan_a13b", "hunyuan_a13b"),
    "inkling": ("inkling", "inkling"),
    "kimi-k3": ("kimi_k3", "kimi_k3"),
    "lfm2.5": ("lfm2", None),
    "llama4-pythonic": ("llama4_pythonic", None),
    "minimax-m2": ("minimax_m2", "minimax_m2"),
    "muse-glimmer": ("muse_glimmer", "muse_glimmer"),
    "seed-oss": ("seed_oss", "seed_oss"),
    "step3.5-flash": ("step3p5", "step3p5"),
}


def write_checkpoint(folder, template):
    """No weights, a token for each byte, and the markers that most parsers look for."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({text: i for i, text in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    ).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 300}))
    return str(folder)


def write_case(case, folder):
    script = runpy.run_path(str(SHARED / "stop-tokens" / "materialize.py"))
    script["materialize"](SHARED / "templates" / case, folder)
    return str(folder)


def outputs(case):
    return json.loads((SHARED / "templates" / case / "case.json").read_bytes())["outputs"]


def prompt(checkpoint, tools, variables=None):
    offered = [tool.as_dict() for tool in tools]
    return checkpoint.template.render(
        [user("Go")], tools=offered, add_generation_prompt=True, variables=variables or {}
    )


def read(checkpoint, text, tools, variables=None, *, cut_off=False):
    """Return the reasoning, the answer and the calls of a reply that arrives a token at a time."""
    codec, ends = Codec(checkpoint), {token.id for token in checkpoint.end_tokens}
    detokenizer = Detokenizer(codec, [], ends)
    parser = ReplyParser(checkpoint.format, prompt(checkpoint, tools, variables), tools, variables)
    parts = [parser.feed(detokenizer.step(token_id)) for token_id in codec.encode(text)]
    parts.append(parser.finish(cut_off=cut_off))
    calls = [{"name": name, "arguments": json.loads(text)} for name, text in calls_in(parts)]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls
