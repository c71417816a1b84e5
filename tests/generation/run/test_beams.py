"""Beam search agrees with transformers' own."""

import pytest
import torch

from tests.support.models import END_OF_TURN

FULL_STOP = 30


@pytest.mark.parametrize(
    ("prompt", "width", "length_penalty", "early_stopping"),
    [
        ("My favourite", 3, 1.0, False),
        ("The sky is", 2, 0.0, True),
        ("The sky is", 3, 2.0, False),
        ("I said no", 2, 1.0, "never"),
    ],
)
def test_beams_equal_those_of_generate(
    server, reference, tokenizer, prompt, width, length_penalty, early_stopping
):
    ids = tokenizer.encode(prompt)
    shared = {
        "num_beams": width,
        "length_penalty": length_penalty,
        "early_stopping": early_stopping,
    }
    generated = reference.generate(
        torch.tensor([ids]),
        max_new_tokens=7,
        num_return_sequences=width,
        eos_token_id=[END_OF_TURN, FULL_STOP],
        pad_token_id=END_OF_TURN,
        **shared,
    )
    expected = [[i for i in row[len(ids) :] if i != END_OF_TURN] for row in generated.tolist()]
    reply = server.complete(
        ids, max_tokens=7, n=width, stop_token_ids=[FULL_STOP], return_token_ids=True, **shared
    )
    assert [[i for i in c.token_ids if i != END_OF_TURN] for c in reply.choices] == expected
