"""`/v1/embeddings`, on a sentence-transformers checkpoint."""

import pytest
from transformers import AutoModel, AutoTokenizer

from tests.support.openapi import violations
from tests.support.server import Server, refusal
from tests.support.shared import needs_shared

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat.", "The weather in Paris is mild in spring, and the owl 🦉 likes it.", "Ja"]
LONG = "one two three " * 200


@pytest.fixture(
    scope="module", params=["transformers", pytest.param("vllm", marks=pytest.mark.slow)]
)
def embedder(request):
    with Server(MINILM, engine=request.param) as server:
        yield server


@pytest.fixture(scope="module")
def expected():
    """What that library does for this model: cut at 256 tokens, average, normalise."""
    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
    inputs = [
        tokenizer(t, truncation=True, max_length=256, return_tensors="pt") for t in [*TEXTS, LONG]
    ]
    means = [model(**each).last_hidden_state[0].mean(dim=0) for each in inputs]
    return [(mean / mean.norm()).tolist() for mean in means]


def vectors(server, inputs, **fields):
    return [
        item.embedding
        for item in server.client.embeddings.create(model=MINILM, input=inputs, **fields).data
    ]


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float", "dimensions": 384}])
def test_vectors_match_a_direct_computation(embedder, expected, fields):
    # Left to itself, the SDK asks for base64.
    assert vectors(embedder, TEXTS, **fields) == [pytest.approx(v, abs=1e-4) for v in expected[:-1]]


@pytest.mark.slow
def test_vectors_match_sentence_transformers(embedder):
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(MINILM, device="cpu").encode([*TEXTS, LONG]).tolist()
    ours = vectors(embedder, [*TEXTS, LONG], extra_body={"truncate_prompt_tokens": -1})
    assert ours == [pytest.approx(vector, abs=1e-4) for vector in theirs]


def test_token_ids_give_the_same_vector(embedder, expected):
    ids = embedder.http.post("/tokenize", json={"prompt": TEXTS[0]}).json()["tokens"]
    assert vectors(embedder, ids) == [pytest.approx(expected[0], abs=1e-4)]


def test_long_input_is_cut_only_on_request(embedder, expected):
    reply = embedder.http.post("/v1/embeddings", json={"input": LONG})
    assert refusal(reply) == (400, "context_length_exceeded", "input")
    cut = vectors(embedder, LONG, extra_body={"truncate_prompt_tokens": -1})
    assert cut == [pytest.approx(expected[-1], abs=1e-4)]


@pytest.mark.parametrize(
    ("fields", "param"),
    [({"dimensions": 8}, "dimensions"), ({"input": []}, "input"), ({"input": [10**6]}, "input")],
)
def test_bad_request_is_refused_by_name(embedder, fields, param):
    reply = embedder.http.post("/v1/embeddings", json={"input": "Hi", **fields})
    assert refusal(reply)[::2] == (400, param)


def test_route_that_the_model_cannot_serve_says_so(embedder, transformers_server):
    assert refusal(embedder.post_chat()) == (400, "unsupported_route", None)
    reply = transformers_server.http.post("/v1/embeddings", json={"input": "Hi"})
    assert refusal(reply) == (400, "unsupported_route", None)


@needs_shared
def test_reply_fits_openais_schema(embedder):
    reply = embedder.http.post("/v1/embeddings", json={"input": TEXTS}).json()
    assert violations("CreateEmbeddingResponse", reply) == []
