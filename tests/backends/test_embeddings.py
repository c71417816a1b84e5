"""`/v1/embeddings`, on a sentence-transformers checkpoint."""

import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file
from transformers import AutoModel, AutoTokenizer

from tests.support.models import MINILM, edit_json
from tests.support.openapi import violations
from tests.support.server import BOTH_ENGINES, Server, endturn, refusal, require_vllm, wait_until
from tests.support.shared import needs_shared

TEXTS = ["A cat.", "The weather in Paris is mild in spring, and the owl 🦉 likes it.", "Ja"]
LONG = "one two three " * 200
TEMPLATE = (
    "{{ lead }}{% for m in messages %}{{ m.role }}: {{ m.content }} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CHAT = [{"role": "user", "content": "A cat?"}, {"role": "assistant", "content": "An owl"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.fixture(scope="module", params=BOTH_ENGINES)
def embedder(request):
    flags = ["--scheduling-policy", "priority"] * (request.param == "vllm")
    with Server(MINILM, "--chat-template", TEMPLATE, *flags, engine=request.param) as server:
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
    [
        ({"dimensions": 8}, "dimensions"),
        ({"input": []}, "input"),
        ({"input": None}, "input"),
        ({"input": [10**6]}, "input"),
        ({"input": [[1], []]}, "input"),
        ({"input": "", "add_special_tokens": False}, "input"),
        ({"truncate_prompt_tokens": 257}, "truncate_prompt_tokens"),
        ({"embed_dtype": "int8"}, "embed_dtype"),
        ({"chat_template_kwargs": {"lead": "a"}}, "chat_template_kwargs"),
        ({"messages": CHAT}, "messages"),
        ({"input": None, "messages": [{"role": "user", "content": LONG}]}, "messages"),
        ({"input": [CHAT, [{"role": "user"}]]}, "input[1][0].content"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content"),
    ],
)
def test_bad_request_is_refused_by_name(embedder, fields, param):
    reply = embedder.http.post("/v1/embeddings", json={"input": "Hi", **fields})
    assert refusal(reply)[::2] == (400, param)


def post(server, **body):
    reply = server.http.post("/v1/embeddings", json=body)
    assert reply.status_code == 200, reply.text
    return reply


def embedded(server, **body):
    return np.array([item["embedding"] for item in post(server, **body).json()["data"]])


def test_reply_has_vllms_id_time_and_usage(embedder):
    reply = post(embedder, input="", request_id="job 7").json()
    assert (reply["id"], reply["created"] > 0) == ("embd-job 7", True)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (2, 0)


@pytest.mark.parametrize("order", ["native", "big", "little"])
@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"])
def test_packed_vectors_are_the_bytes_that_vllm_writes(embedder, kind, order):
    require_vllm()
    from vllm.utils.serial_utils import tensor2binary

    [vector] = embedded(embedder, input="Ja")
    theirs = tensor2binary(torch.tensor(vector, dtype=torch.float32), kind, order)
    body = {"input": "Ja", "embed_dtype": kind, "endianness": order}
    [item] = post(embedder, **body, encoding_format="base64").json()["data"]
    bare = post(embedder, **body, encoding_format="bytes_only")
    assert (base64.b64decode(item["embedding"]), bare.content) == (theirs, theirs)
    assert "metadata" not in bare.headers


def test_header_of_a_binary_reply_says_where_each_vector_is(embedder, expected):
    reply = post(embedder, input=TEXTS, encoding_format="bytes", embed_dtype="float16")
    items = json.loads(reply.headers["metadata"])["data"]
    rows = [np.frombuffer(reply.content[i["start"] : i["end"]], i["embed_dtype"]) for i in items]
    np.testing.assert_allclose(rows, expected[:-1], atol=1e-3)
    assert [(item["index"], item["shape"]) for item in items] == [(i, [384]) for i in range(3)]


def test_fields_that_do_nothing_here_are_named(embedder):
    chats = [CHAT, [CHAT[0] | {"mood": "calm"}]]
    reply = post(embedder, messages=chats, embed_dtype="float16", priority=-1)
    named = {"messages[1][0].mood", "embed_dtype"}
    named |= {"priority"} if embedder.engine == "transformers" else set()
    assert set(reply.headers["x-endturn-ignored"].split(", ")) == named


def test_truncation_on_the_left_keeps_the_end_and_the_special_tokens(embedder):
    left = {"truncate_prompt_tokens": 5, "truncation_side": "left"}
    cut = embedded(embedder, input=["an owl and a cat", LONG * 9 + "and a cat"], **left)
    np.testing.assert_allclose(cut, embedded(embedder, input=["and a cat"] * 2), atol=1e-4)
    ids = list(range(2000, 2009))
    cut = embedded(embedder, input=ids, **left)
    np.testing.assert_allclose(cut, embedded(embedder, input=ids[-5:]), atol=1e-4)


def test_padding_fills_the_context(embedder):
    ids = embedder.http.post("/tokenize", json={"prompt": "Ja"}).json()["tokens"]
    padded = embedded(embedder, input="Ja", padding="max_length")
    np.testing.assert_allclose(padded, embedded(embedder, input=(ids + [0] * 256)[:256]), atol=1e-4)


def test_many_padded_inputs_keep_their_order(embedder):
    body = {"input": ["Ja"] * 16 + ["Nein"], "padding": "max_length"}
    reply = embedder.http.post("/v1/embeddings", json=body).json()
    assert (len(reply["data"]), reply["usage"]["prompt_tokens"]) == (17, 17 * 256)
    [alone] = embedded(embedder, input="Nein", padding="max_length")
    np.testing.assert_allclose(reply["data"][-1]["embedding"], alone, atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "user: A cat? [SEP] assistant: An owl [SEP]"),
        ({"add_generation_prompt": True}, "user: A cat? [SEP] assistant: An owl [SEP] assistant:"),
        ({"continue_final_message": True}, "user: A cat? [SEP] assistant: An owl"),
        ({"add_special_tokens": True}, "[CLS] user: A cat? [SEP] assistant: An owl [SEP] [SEP]"),
        (
            {"chat_template_kwargs": {"lead": "Go "}},
            "Go user: A cat? [SEP] assistant: An owl [SEP]",
        ),
    ],
)
def test_chat_is_embedded_as_its_template_writes_it(embedder, fields, text):
    [vector] = embedded(embedder, input=text, add_special_tokens=False)
    for field in ("messages", "input"):
        for chats, count in ((CHAT, 1), ([CHAT, CHAT], 2)):
            ours = embedded(embedder, **{field: chats}, **fields)
            np.testing.assert_allclose(ours, [vector] * count, atol=1e-4)


def test_chat_is_tokenized_as_it_is_embedded(embedder):
    counted = embedder.http.post("/tokenize", json={"messages": CHAT}).json()["count"]
    usage = post(embedder, messages=CHAT, add_generation_prompt=True).json()["usage"]
    assert counted == usage["prompt_tokens"]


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


def test_line_of_a_batch_may_hold_a_chat_but_cannot_ask_for_bytes(embedder):
    bodies = {"chat": {"messages": CHAT}, "bytes": {"input": "Hi", "encoding_format": "bytes"}}
    url, client = "/v1/embeddings", embedder.client
    lines = [{"custom_id": k, "method": "POST", "url": url, "body": v} for k, v in bodies.items()]
    content = "\n".join(map(json.dumps, lines)).encode()
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")
    wait_until(lambda: client.batches.retrieve(batch.id).status == "completed", "the batch ends")
    batch = client.batches.retrieve(batch.id)
    assert json.loads(client.files.content(batch.output_file_id).text)["custom_id"] == "chat"
    assert "a batch's results are JSON" in client.files.content(batch.error_file_id).text
