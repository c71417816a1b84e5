"""Grammars that name special tokens, and the tokens that each must give."""

import json

from tests.support.models import START_OF_TURN

MARKER = "<|im_start|>"
QUOTE = 18
STRING = {"type": "string"}
MARKED_STRING = {
    "type": "tag",
    "begin": f"a{MARKER}",
    "content": {"type": "json_schema", "json_schema": STRING},
    "end": MARKER,
}
CASES = [
    ({"json": STRING}, [QUOTE, QUOTE]),
    ({"json": STRING | {"maxLength": 40}}, [QUOTE, QUOTE]),
    ({"choice": [f'"{MARKER}']}, [QUOTE, START_OF_TURN]),
    ({"regex": r'<\|im_start\|>"[^"]*"'}, [START_OF_TURN, QUOTE, QUOTE]),
    (
        {"structural_tag": json.dumps({"format": MARKED_STRING})},
        [81, START_OF_TURN, QUOTE, QUOTE, START_OF_TURN],
    ),
]


def written(server, constraint):
    """The ids before the end token."""
    bias = {START_OF_TURN: 100, QUOTE: 60}
    reply = server.chat(structured_outputs=constraint, logit_bias=bias, return_token_ids=True)
    assert reply.choices[0].finish_reason == "stop"
    return reply.choices[0].token_ids[:-1]
