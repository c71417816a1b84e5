"""`/v1/embeddings`, on a sentence-transformers checkpoint."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file
from transformers import AutoModel, AutoTokenizer

from tests.support.models import MINILM, edit_json
from tests.support.openapi import violations
from tests.support.server import BOTH_ENGINES, Server, endturn, refusal
from tests.support.shared import needs_shared

TEXTS = ["A cat.", "The weather in Paris is mild in spring, and the owl 🦉 likes it.", "Ja"]
LONG = "one two three " * 200


@pytest.fixture(scope="module", params=BOTH_ENGINES)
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


def test_special_tokens_can_be_left_out(embedder):
    body = {"prompt": TEXTS[0], "add_special_tokens": False}
    ids = embedder.http.post("/tokenize", json=body).json()["tokens"]
    [bare] = vectors(embedder, TEXTS[0], extra_body={"add_special_tokens": False})
    assert vectors(embedder, ids) == [pytest.approx(bare, abs=1e-4)]
    assert vectors(embedder, TEXTS[0]) != [pytest.approx(bare, abs=1e-4)]


def test_normalisation_can_be_left_out(embedder, expected):
    [raw] = vectors(embedder, TEXTS[0], extra_body={"use_activation": False, "cache_salt": "a"})
    assert np.linalg.norm(raw) > 2
    assert raw / np.linalg.norm(raw) == pytest.approx(expected[0], abs=1e-4)


def test_input_type_is_named_where_the_model_has_no_prompt_for_it(embedder):
    reply = embedder.http.post("/v1/embeddings", json={"input": "Hi", "input_type": "query"})
    assert (reply.status_code, reply.headers["x-endturn-ignored"]) == (200, "input_type")


def test_two_requests_at_once_may_each_have_as_many_inputs_as_openai_takes(embedder, expected):
    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(vectors, [embedder] * 2, [[TEXTS[2]] * 2047 + TEXTS[:1]] * 2))
    for reply in replies:
        np.testing.assert_allclose(reply, [expected[2]] * 2047 + expected[:1], atol=1e-4)
    reply = embedder.http.post("/v1/embeddings", json={"input": ["a"] * 2049})
    assert "--max-inputs-per-request" in reply.text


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


def test_embedder_scores_by_the_cosine(embedder, expected):
    reply = embedder.http.post("/score", json={"text_1": TEXTS[0], "text_2": TEXTS}).json()
    cosines = np.array(expected[:-1]) @ expected[0]
    assert [item["score"] for item in reply["data"]] == pytest.approx(cosines, abs=1e-4)


@pytest.mark.parametrize("engine", BOTH_ENGINES)
@pytest.mark.slow
def test_dense_layer_shorter_vectors_and_the_operators_truncation(tmp_path, expected, engine):
    patterns = ["*.json", "model.safetensors"]
    folder = shutil.copytree(snapshot_download(MINILM, allow_patterns=patterns), tmp_path / "m")
    modules = json.loads((folder / "modules.json").read_bytes())
    dense = {"idx": 2, "name": "2", "path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    (folder / "modules.json").write_text(json.dumps([*modules[:2], dense, modules[2]]))
    (folder / "2_Dense").mkdir()
    layer = {"in_features": 384, "out_features": 64, "bias": False}
    layer["activation_function"] = "torch.nn.modules.linear.Identity"
    (folder / "2_Dense/config.json").write_text(json.dumps(layer))
    edit_json(folder / "config.json", matryoshka_dimensions=[16, 64])
    assert "2_Dense/model.safetensors is missing" in endturn("serve", folder, "--port", 0).stderr

    weight = np.random.default_rng(0).normal(size=(64, 384)).astype("float32")
    save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    flags = "--served-model-name", MINILM, "--truncate-prompt-tokens", -1
    with Server(folder, *flags, engine=engine) as server:
        for size, fields in (64, {}), (16, {"dimensions": 16}):
            projected = [(weight @ vector)[:size] for vector in expected]
            assert vectors(server, [*TEXTS, LONG], **fields) == [
                pytest.approx(vector / np.linalg.norm(vector), abs=1e-4) for vector in projected
            ]
        reply = server.http.post("/v1/embeddings", json={"input": "Hi", "dimensions": 8})
        assert "trained for 16, 64" in reply.text
