"""`/tokenize` and `/detokenize`, in vLLM's shape."""

from tests.support.models import CAT, VOCAB_SIZE
from tests.support.server import refusal


def test_text_makes_the_round_trip(server):
    body = {"prompt": " cat<|im_end|>", "return_token_strs": True}
    reply = server.http.post("/tokenize", json=body).json()
    tokens = [CAT, 2]
    assert reply == {
        "count": 2,
        "max_model_len": 8192,
        "tokens": tokens,
        "token_strs": ["Ġcat", "<|im_end|>"],
    }
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {
        "prompt": body["prompt"]
    }


def test_messages_give_the_ids_that_chat_uses(server):
    messages = [{"role": "user", "content": "Hi"}]
    tokens = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert tokens == server.chat(messages, max_tokens=1, return_token_ids=True).prompt_token_ids


def test_text_longer_than_the_context_can_be_counted(transformers_server):
    assert (
        transformers_server.http.post("/tokenize", json={"prompt": " cat" * 20_000}).json()["count"]
        == 20_000
    )


def test_bad_input_is_refused_by_name(transformers_server):
    post = transformers_server.http.post
    assert refusal(post("/detokenize", json={"tokens": [VOCAB_SIZE]}))[::2] == (400, "tokens")
    assert refusal(post("/tokenize", json={}))[::2] == (400, "prompt")
