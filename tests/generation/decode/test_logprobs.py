"""Logprobs are the raw model's, whatever the sampling settings."""

import pytest
import torch

from tests.support.models import CAT, force

PROMPT = "The owl 🦉 said"


def direct_logprobs(reference, ids):
    return reference(torch.tensor([ids])).logits[0].log_softmax(-1)


def test_chat_logprobs_match_a_forward_pass(server, reference):
    reply = server.chat(
        logprobs=True, top_logprobs=4, return_token_ids=True,
        temperature=1.5, top_k=3, seed=1, presence_penalty=1, max_tokens=5,
    )  # fmt: skip
    [choice] = reply.choices
    rows = direct_logprobs(reference, reply.prompt_token_ids + choice.token_ids)
    rows = rows[len(reply.prompt_token_ids) - 1 : -1]
    for entry, token_id, row in zip(choice.logprobs.content, choice.token_ids, rows, strict=True):
        assert entry.logprob == pytest.approx(float(row[token_id]), abs=1e-3)
        top = [other.logprob for other in entry.top_logprobs]
        assert top == pytest.approx(row.topk(4).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("repeats", [1, 60])
def test_echo_scores_a_prompt_without_generating(server, reference, tokenizer, repeats):
    prompt = PROMPT * repeats
    reply = server.complete(prompt, echo=True, max_tokens=0, logprobs=1)
    [choice] = reply.choices
    ids = tokenizer.encode(prompt)
    expected = direct_logprobs(reference, ids)[range(len(ids) - 1), ids[1:]].tolist()
    assert (choice.text, reply.usage.completion_tokens) == (prompt, 0)
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)


def test_text_offsets_point_into_the_text(server):
    [choice] = server.complete(PROMPT, echo=True, max_tokens=2, logprobs=0, **force(CAT)).choices
    pairs = zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True)
    whole = [(token, at) for token, at in pairs if not token.startswith("bytes:")]
    assert whole == [("The", 0), (" owl", 3), (" said", 9), (" cat", 14), (" cat", 18)]


def test_bytes_rebuild_a_character_that_spans_tokens(server):
    [choice] = server.chat(logprobs=True, structured_outputs={"choice": ["🦉"]}).choices
    *pieces, end_token = choice.logprobs.content
    assert (len(pieces) > 1, end_token.token.startswith("<|")) == (True, True)
    assert (
        bytes(b for piece in pieces for b in piece.bytes).decode() == choice.message.content == "🦉"
    )


def test_streamed_logprobs_equal_unstreamed_ones(server):
    fields = {"prompt": PROMPT, "echo": True, "logprobs": 2, "stop": " cat cat c", **force(CAT)}
    whole = server.complete(**fields).choices[0].logprobs
    parts = [chunk.choices[0].logprobs for chunk in server.complete(stream=True, **fields)]
    assert [t for part in parts for t in part.tokens] == whole.tokens
    assert [at for part in parts for at in part.text_offset] == whole.text_offset
    streamed = [logprob for part in parts for logprob in part.token_logprobs]
    assert streamed[1:] == pytest.approx(whole.token_logprobs[1:], abs=1e-3)
