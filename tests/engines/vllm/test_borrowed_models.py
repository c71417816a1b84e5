"""The models and routes that vLLM's own handlers serve, on one server with several of them."""

import json
import re

import pytest
import torch
import transformers

from tests.support import models
from tests.support.server import Server, refusal, wait_until

pytestmark = pytest.mark.slow

NER = "dslim/bert-base-NER"
ALICE, BOB = ({"Authorization": f"Bearer key-{name}"} for name in ("a", "b"))
TEXTS = ["Ada Lovelace lived in London.", "The parcel came late."]
LABELS = {0: "sad", 1: "calm", 2: "glad"}
SCORE_TEMPLATE = (
    "Query: {{ (messages | selectattr('role', 'eq', 'query') | first).content }}\n"
    "Document: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}\nAnswer:"
)
# These are the overrides that vLLM documents for Qwen3-Reranker.
AS_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


def write_classifier(out):
    config = transformers.AutoConfig.from_pretrained(models.write_tiny(out), id2label=LABELS)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(out)
    return out


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("borrowed")
    return {
        "mood": write_classifier(root / "mood"),
        "judge": models.write_tiny(root / "judge", "qwen3", head_dim=64, initializer_range=0.2),
    }


@pytest.fixture(scope="module")
def server(folders):
    shared = {"engine": "vllm", "dtype": "float32", "enforce-eager": True, "max-model-len": 256}
    judge = {"runner": "pooling", "hf-overrides": AS_RERANKER, "chat-template": SCORE_TEMPLATE}
    others = [
        {"model": str(folders["judge"]), "served-model-name": "judge", **judge},
        {"model": models.MINILM, "served-model-name": "vectors"},
        {"model": NER, "served-model-name": "names"},
    ]
    flags = [word for other in others for word in ("--also", json.dumps(shared | other))]
    flags += ["--served-model-name", "mood", "--max-model-len", 256, "--enable-log-requests"]
    flags += ["--named-api-key", "alice=key-a", "bob=key-b", "--max-concurrent-requests", 16]
    flags += ["--max-body-bytes", 2**20]
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    with Server(folders["mood"], *flags, engine="vllm", key="operator", env=env) as server:
        yield server


def post(server, path, headers=None, **body):
    reply = server.http.post(path, json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.json()


def logits_of(kind, name, text):
    encoded = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    with torch.no_grad():
        return kind.from_pretrained(name)(**encoded).logits[0]


def test_each_model_shows_its_task_and_answers_its_example(server):
    cards = server.http.get("/v1/models").json()["data"]
    tasks = {card["id"]: card["task"] for card in cards}
    assert tasks == {"mood": "classify", "judge": "score", "vectors": "embed", "names": "pool"}
    for card in cards:
        answer = post(
            server, card["example"]["route"], model=card["id"], **card["example"]["fields"]
        )
        assert answer["model"] == card["id"]


def test_classifier_gives_the_probabilities_that_transformers_does(server, folders):
    kind = transformers.AutoModelForSequenceClassification
    for text, result in zip(TEXTS, post(server, "/classify", input=TEXTS)["data"], strict=True):
        wanted = logits_of(kind, folders["mood"], text).softmax(0)
        assert result["probs"] == pytest.approx(wanted.tolist(), abs=1e-4)
        assert result["label"] == LABELS[wanted.argmax().item()]


def test_token_classifier_finds_the_names(server):
    [result] = post(server, "/pooling", model="names", input=TEXTS[0])["data"]
    wanted = logits_of(transformers.AutoModelForTokenClassification, NER, TEXTS[0]).softmax(1)
    assert torch.allclose(torch.tensor(result["data"]), wanted, atol=1e-3)
    labels = transformers.AutoConfig.from_pretrained(NER).id2label
    assert {labels[i] for i in wanted.argmax(1).tolist()} >= {"B-PER", "B-LOC"}


def test_reranker_stored_as_a_chat_model_scores_yes_against_no(server, folders, tokenizer):
    results = post(server, "/v1/rerank", model="judge", query="Who?", documents=TEXTS)["results"]
    assert len(results) == len(TEXTS)
    for result in results:
        prompt = f"Query: Who?\nDocument: {TEXTS[result['index']]}\nAnswer:"
        logits = logits_of(transformers.AutoModelForCausalLM, folders["judge"], prompt)[-1]
        wanted = logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1]
        assert result["relevance_score"] == pytest.approx(wanted.item(), abs=1e-3)


def test_our_own_route_still_serves_the_other_models(server):
    body = {"model": "vectors", "query": "Who?", "documents": TEXTS, "prompt_name": ""}
    strict = {"X-Endturn-On-Unsupported": "error"}  # vLLM's handler has no prompt_name.
    assert len(post(server, "/v1/rerank", strict, **body)["results"]) == len(TEXTS)


def test_embedder_gives_one_vector_on_every_route(server):
    [ours] = post(server, "/v1/embeddings", input=TEXTS[0])["data"]
    [pooled] = post(server, "/pooling", model="vectors", input=TEXTS[0])["data"]
    [cohere] = post(server, "/v2/embed", texts=TEXTS[:1])["embeddings"]["float"]
    assert pooled["data"] == pytest.approx(ours["embedding"], abs=1e-5)
    assert cohere == pytest.approx(ours["embedding"], abs=1e-5)


def test_sagemakers_route_reaches_a_classifier(server):
    assert post(server, "/invocations", model="mood", input="Hi")["data"][0]["num_classes"] == 3


def test_usage_is_logged_and_the_text_is_too_when_asked(server):
    headers = ALICE | {"X-Request-Id": "counted"}
    usage = post(server, "/classify", headers, input=["A private remark."] * 40)["usage"]
    line = wait_until(lambda: re.search(r'\{.*"counted".*"status".*\}', server.log), "it is logged")
    logged = json.loads(line[0])
    assert (logged["prompt_tokens"], logged["key"]) == (usage["prompt_tokens"], "alice")
    assert server.log.count("A private remark.") == 40


def test_keys_share_no_cached_prefix(server):
    def cached(headers, name):
        post(server, "/classify", headers | {"X-Request-Id": name}, input="A long text. " * 50)
        line = wait_until(
            lambda: re.search(rf'\{{.*"{name}".*"status".*\}}', server.log), "it is logged"
        )
        return json.loads(line[0])["cached_tokens"]

    assert (cached(ALICE, "first"), cached(BOB, "other")) == (0, 0)
    assert cached(ALICE, "again") > 0


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "file:///no/such.png"}},
        {"image_url": "URL"},
        {"type": "input_image", "image_url": "URL"},
        {"type": "audio_url", "audio_url": {"url": "URL"}},
    ],
)
def test_media_in_a_borrowed_body_obey_our_rules(server, part):
    part = json.loads(json.dumps(part).replace("URL", f"{server.url}/fetched.png"))
    reply = server.http.post("/classify", json={"messages": [{"role": "user", "content": [part]}]})
    assert refusal(reply) == (400, "unsupported_parameter", "messages[0].content[0]")
    assert "fetched.png" not in server.log


def test_reply_with_too_many_vectors_is_refused(server):
    [one] = post(server, "/pooling", model="vectors", input="a")["data"]
    inputs = ["a"] * (2**20 // (4 * len(one["data"])) + 1)
    reply = server.http.post("/pooling", json={"model": "vectors", "input": inputs})
    assert refusal(reply) == (400, "limit_exceeded", "input")


def test_client_that_leaves_takes_its_inputs_out_of_the_engine(server):
    def finished():
        return server.metric("vllm:request_success_total", 0, model_name="names")

    before, inputs = finished(), ["A long text. " * 50] * 1000
    with server.open_post("/pooling", {"model": "names", "input": inputs}):
        wait_until(lambda: finished() > before, "the work has begun", timeout=120)
        assert server.metric("vllm:num_requests_waiting", model_name="names") <= 16
    wait_until(lambda: not server.metric("endturn_requests_running"), "the request has ended")
    post(server, "/pooling", model="names", input="Hi")  # This would wait behind all the others.
    assert finished() - before < 100
    assert '"status":499' in server.log


def test_control_route_needs_an_operator_and_a_model(server):
    assert refusal(server.http.post("/pause", headers=ALICE)) == (403, "permission_denied", None)
    assert refusal(server.http.post("/pause")) == (400, "missing_parameter", "model")
    assert refusal(server.http.post("/pause?model=mood&mode=x")) == (400, "invalid_value", "mode")
    assert post(server, "/classify", input="Hi")["data"]


def test_pause_of_one_model_refuses_its_requests_alone(server):
    assert server.http.post("/pause?model=vectors").json() == {"status": "paused"}
    for path in ("/v1/embeddings", "/pooling"):
        reply = server.http.post(path, json={"model": "vectors", "input": "Hi"})
        assert refusal(reply) == (503, "engine_paused", None)
    assert post(server, "/classify", input="Hi")["data"]
    for _ in range(20):  # A request right after the reply to /resume must not lose a race.
        server.http.post("/pause?model=vectors").raise_for_status()
        server.http.post("/resume?model=vectors").raise_for_status()
        assert post(server, "/v1/embeddings", input="Hi")["data"]
