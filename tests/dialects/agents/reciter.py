"""A real checkpoint whose weights make it say a fixed script, a turn for each tool result.

Its layers are zero, so the next token depends on the last one alone. Each turn is a chain of
tokens of its own, and the template ends the prompt with the cue of the turn that is due.
"""

from itertools import pairwise

from tests.support import models
from tests.support.server import ROOT

_PIECES = 3
_CUE = """
{%- if add_generation_prompt and tools -%}
    {{- "[turn %d]" % (messages | selectattr("role", "eq", "tool") | list | length) -}}
{%- endif -%}"""


def _cut(text):
    ends = [len(text) * i // _PIECES for i in range(_PIECES + 1)]
    return [text[start:end] for start, end in pairwise(ends)]


def write_reciter(out, turns):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    chains = [[f"[turn {i}]", *_cut(turn), "<|im_end|>"] for i, turn in enumerate(turns)]
    steps = [step for chain in chains for step in pairwise(chain)]
    assert len(dict(steps)) == len(steps), "two turns have a piece in common"

    tokenizer = AutoTokenizer.from_pretrained(models.SMOL)
    tokenizer.add_tokens([piece for piece, _ in steps])
    template = (ROOT / "server/endturn/model/templates/chatml-tools.jinja").read_text()
    tokenizer.chat_template = template + _CUE
    models.write_tiny(out, vocab_size=len(tokenizer), max_position_embeddings=32768)
    tokenizer.save_pretrained(out)

    model = AutoModelForCausalLM.from_pretrained(out).requires_grad_(False)
    weights = {name: torch.zeros_like(weight) for name, weight in model.state_dict().items()}
    weights["model.norm.weight"] += 1
    for axis, step in enumerate(steps):
        last, following = tokenizer.convert_tokens_to_ids(list(step))
        weights["model.embed_tokens.weight"][last, axis] = 1
        weights["lm_head.weight"][following, axis] = 10
    model.save_pretrained(out, state_dict=weights)
    return out
