"""Write the table in docs/reference/parameters.md from the declarations."""

import json
import re
from pathlib import Path

from endturn.backends.local import supported_over
from endturn.core.params.catalog import describe_parameters
from endturn.engines.llamacpp import engine as llamacpp
from endturn.engines.transformers import engine as transformers
from endturn.engines.vllm import support as vllm
from endturn.upstreams.anthropic.engine import ANTHROPIC_PARAMS
from endturn.upstreams.openai.profiles import OPENAI_PARAMS, VLLM_PARAMS

PAGE = Path(__file__).parents[1] / "docs/reference/parameters.md"
ENGINES = {
    "vllm": supported_over(
        frozenset({*vllm.NATIVE, *vllm.ALWAYS, *vllm.OF_OUR_PROCESSOR, *vllm.GIVEN_FLAGS})
    ),
    "transformers": supported_over(frozenset(transformers.PARAMS)),
    "llamacpp": supported_over(llamacpp.PARAMS),
    "remote (openai)": OPENAI_PARAMS,
    "remote (vllm)": VLLM_PARAMS,
    "anthropic": ANTHROPIC_PARAMS,
}
BOUNDS = {
    "minimum": "≥ {}",
    "exclusiveMinimum": "> {}",
    "maximum": "≤ {}",
    "maxItems": "≤ {} items",
    "maxLength": "≤ {} characters",
}


def row(entry):
    bounds = [BOUNDS[kind].format(limit) for kind, limit in entry["range"].items()]
    needs = f" Needs `{entry['needs']}`." if entry["needs"] else ""
    return [
        ", ".join(f"`{name}`" for name in (entry["name"], *entry["aliases"])),
        ", ".join([entry["type"], *bounds]),
        f"`{json.dumps(entry['default'])}`",
        entry["description"] + needs,
        *("✓" if entry["name"] in supported else "" for supported in ENGINES.values()),
    ]


def refreshed(page):
    header = ["Names", "Type", "Default", "Meaning", *ENGINES]
    rows = [header, ["---"] * len(header), *map(row, describe_parameters())]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    return re.sub(r"(?s)(?<=<!-- table -->\n).*(?=<!-- end)", lambda _: table, page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
