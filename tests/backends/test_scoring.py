"""Reranking and scores, on a cross-encoder."""

import cohere
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from endturn.backends.scoring import _cut
from endturn.model.tokenizer.codec import Frame
from tests.support.models import MARCO, SMOL, VOCAB_SIZE
from tests.support.server import BOTH_ENGINES, Server, refusal

QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Owls hunt at night 🦉.", "Berlin has 3.7 million inhabitants.", "Berlin has museums."]
LONG = "Berlin is a large city. " * 200


@pytest.fixture(scope="module", params=BOTH_ENGINES)
def reranker(request):
    with Server(MARCO, engine=request.param) as server:
        yield server


@pytest.fixture(scope="module")
def marco_tokenizer():
    return AutoTokenizer.from_pretrained(MARCO)


@pytest.fixture(scope="module")
def expected(marco_tokenizer):
    model = AutoModelForSequenceClassification.from_pretrained(MARCO)

    def score(document):
        pair = marco_tokenizer(QUERY, document, truncation=True, return_tensors="pt")
        return pytest.approx(model(**pair).logits.item(), abs=1e-3)

    return score


def scores(server, **body):
    reply = server.http.post("/score", json=body)
    assert reply.status_code == 200, reply.text
    return [item["score"] for item in reply.json()["data"]]


@pytest.mark.parametrize(
    "body",
    [
        {"text_1": QUERY, "text_2": DOCUMENTS},
        {"queries": [QUERY] * 3, "documents": DOCUMENTS},
        {"queries": [QUERY], "items": DOCUMENTS},
    ],
)
def test_scores_match_a_direct_computation(reranker, expected, body):
    assert scores(reranker, **body) == [expected(document) for document in DOCUMENTS]


@pytest.mark.slow
def test_scores_match_sentence_transformers(reranker):
    from sentence_transformers import CrossEncoder

    theirs = CrossEncoder(MARCO, device="cpu").predict([(QUERY, d) for d in (*DOCUMENTS, LONG)])
    ours = scores(reranker, queries=QUERY, items=[*DOCUMENTS, LONG], truncate_prompt_tokens=-1)
    assert ours == pytest.approx(theirs.tolist(), abs=1e-3)


def test_special_tokens_can_be_left_out(reranker, marco_tokenizer):
    pair = marco_tokenizer(QUERY, DOCUMENTS[1], add_special_tokens=False, return_tensors="pt")
    logit = AutoModelForSequenceClassification.from_pretrained(MARCO)(**pair).logits.item()
    ours = scores(reranker, queries=QUERY, items=DOCUMENTS[1], add_special_tokens=False)
    assert ours == [pytest.approx(logit, abs=1e-3)]


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_coheres_clients_rerank(reranker, expected, kind):
    client = kind(api_key="none", base_url=reranker.url)
    results = client.rerank(model=MARCO, query=QUERY, documents=DOCUMENTS, top_n=2).results
    assert [(r.index, r.relevance_score) for r in results] == [
        (i, expected(DOCUMENTS[i])) for i in (1, 2)
    ]


def test_documents_may_be_objects_and_come_back_unless_declined(reranker):
    body = {"query": QUERY, "documents": [{"text": text} for text in DOCUMENTS], "top_n": 9}
    results = reranker.http.post("/v1/rerank", json=body).json()["results"]
    assert [result["document"]["text"] for result in results] == [DOCUMENTS[i] for i in (1, 2, 0)]
    bare = reranker.http.post("/rerank", json=body | {"return_documents": False}).json()
    assert bare["results"][0].keys() == {"index", "relevance_score"}


def test_strings_and_objects_mix_and_other_keys_are_named(reranker):
    documents = ["a", {"text": "b", "title": "c"}, "d"]
    reply = reranker.http.post("/v1/rerank", json={"query": QUERY, "documents": documents})
    assert (reply.status_code, reply.headers["x-endturn-ignored"]) == (200, "documents[1].title")


def test_long_pair_is_cut_only_on_request(reranker, expected):
    body = {"text_1": QUERY, "text_2": LONG}
    reply = reranker.http.post("/score", json=body)
    assert refusal(reply) == (400, "context_length_exceeded", "text_2")
    assert scores(reranker, **body, truncate_prompt_tokens=-1) == [expected(LONG)]
    assert scores(reranker, **body, max_tokens_per_doc=5) == [expected("Berlin is a large city")]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v2/rerank", {"query": "a", "documents": []}, "documents"),
        ("/v2/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents[0].text"),
        ("/v2/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n"),
        ("/v2/rerank", {"query": "a", "documents": ["b"], "instruction": "c"}, "instruction"),
        ("/v2/rerank", {"query": "a", "documents": ["b"] * 2049}, "documents"),
        ("/score", {"text_1": ["a", "b"], "text_2": ["c"]}, "text_2"),
        ("/score", {"text_1": "a"}, "documents"),
        ("/score", {"text_1": "a", "queries": "b", "text_2": "c"}, "text_1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_request_is_refused_by_name(reranker, path, body, param):
    assert refusal(reranker.http.post(path, json=body))[::2] == (400, param)


def test_truncation_on_the_left_keeps_the_query_and_the_documents_end(reranker, expected):
    body = {"queries": QUERY, "truncation_side": "left", "truncate_prompt_tokens": 17}
    ending = "The owls hunt there at night."
    assert scores(reranker, **body, items=LONG * 9 + ending) == [expected(ending)]
    first = scores(reranker, **body, items=LONG + ending, max_tokens_per_doc=12)
    assert first == [expected(". Berlin is a large city.")]


def test_padded_pair_fills_the_context(reranker):
    body = {"query": QUERY, "documents": DOCUMENTS[0], "padding": "max_length"}
    reply = reranker.http.post("/rerank", json=body, headers={"X-Request-Id": "job-7"}).json()
    assert (reply["id"], reply["usage"]["prompt_tokens"]) == ("score-job-7", 512)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(5, 50))
def test_any_pair_is_cut_as_its_tokenizer_would(marco_tokenizer, first, second, limit):
    theirs = marco_tokenizer("cat " * first, "dog " * second, truncation=True, max_length=limit)
    cat, dog = marco_tokenizer.convert_tokens_to_ids(["cat", "dog"])
    frame = Frame(marco_tokenizer.backend_tokenizer, texts=2)
    ours = frame.around(*_cut([cat] * first, [dog] * second, limit - frame.size))
    assert ours == (theirs.input_ids, theirs.token_type_ids)


@pytest.mark.slow
def test_chat_model_that_reranks_is_given_its_template_and_a_sigmoid(tmp_path):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "llama", vocab_size=VOCAB_SIZE, intermediate_size=32, num_labels=1, **shape
    )
    config.initializer_range = 0.5
    model = AutoModelForSequenceClassification.from_config(config)
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = (
        "{{ instruction }}{% for m in messages %}"
        "{{ 'Q: ' if m.role == 'query' else ' D: ' }}{{ m.content }}{% endfor %}<|im_end|>"
    )
    for part in model, tokenizer:
        part.save_pretrained(tmp_path)

    def direct(text):
        logits = model(**tokenizer(text, return_tensors="pt")).logits
        return pytest.approx(logits.sigmoid().item(), abs=1e-4)

    with Server(tmp_path, "--truncate-prompt-tokens", 12) as server:
        ours = scores(server, queries="a", items=["b", "cat" + " cat" * 50], instruction="Go.")
    assert ours == [
        direct("Go.Q: a D: b<|im_end|>"),
        direct("Go.Q: a D: cat cat cat cat<|im_end|>"),
    ]
