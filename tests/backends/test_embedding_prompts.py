"""The prompts, lower-casing and pooling modes that a sentence-transformers checkpoint asks for."""

import json
import shutil

import pytest
from huggingface_hub import snapshot_download

from tests.support.models import MARCO, MINILM
from tests.support.server import Server, endturn, refusal, require_vllm

TEXTS = ["A SWALLOW flies.", "Trout swim up the river in the spring."]
PROMPTS = {"query": "Find: ", "passage": "Text to find: ", "Clustering": "Topic: "}
SETTINGS = "config_sentence_transformers.json"
POOLING = "1_Pooling/config.json"
MODES = ["cls_token", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]


def variant(folder, model, edits):
    """A copy of a checkpoint, with these keys set in its JSON files."""
    source = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("onnx", "openvino"))
    for name, changes in edits.items():
        path = folder / name
        before = json.loads(path.read_bytes()) if path.exists() else {}
        path.write_text(json.dumps(before | changes))
    return str(folder)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    prompted = {
        SETTINGS: {"prompts": PROMPTS, "default_prompt_name": "query"},
        "tokenizer.json": {"normalizer": None},
        "tokenizer_config.json": {"do_lower_case": False},
        "sentence_bert_config.json": {"do_lower_case": True},
    }
    pooled = {
        SETTINGS: {"prompts": PROMPTS, "default_prompt_name": "query", "truncate_dim": 2200},
        POOLING: {f"pooling_mode_{mode}": True for mode in MODES} | {"include_prompt": False},
    }
    reranker = {
        SETTINGS: {
            "model_type": "CrossEncoder",
            "prompts": PROMPTS,
            "default_prompt_name": "query",
            "activation_fn": "torch.nn.modules.activation.Sigmoid",
        }
    }
    return {
        "prompted": variant(root / "prompted", MINILM, prompted),
        "pooled": variant(root / "pooled", MINILM, pooled),
        "reranker": variant(root / "reranker", MARCO, reranker),
    }


@pytest.fixture(scope="module")
def served(folders):
    others = ("--also", folders["pooled"], "--also", folders["reranker"])
    with Server(folders["prompted"], *others) as server:
        yield server


def embed(server, inputs, **fields):
    body = {"model": server.model, "input": inputs, **fields}
    reply = server.http.post("/v1/embeddings", json=body)
    assert (reply.status_code, reply.headers.get("x-endturn-ignored")) == (200, None), reply.text
    return [item["embedding"] for item in reply.json()["data"]]


def score(server, model, query, **fields):
    body = {"model": model, "queries": query, "documents": TEXTS, **fields}
    return [item["score"] for item in server.http.post("/score", json=body).json()["data"]]


def close_to(vectors):
    return [pytest.approx(list(vector), abs=1e-4) for vector in vectors]


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({}, "Find: "),
        ({"prompt_name": "passage"}, "Text to find: "),
        ({"input_type": "search_query"}, "Find: "),
        ({"input_type": "search_document"}, "Text to find: "),
        ({"input_type": "document"}, "Text to find: "),
        ({"input_type": "clustering"}, "Topic: "),
    ],
)
def test_chosen_or_default_prompt_goes_before_each_text(served, fields, prompt):
    by_hand = embed(served, [prompt + text for text in TEXTS], prompt_name="")
    assert embed(served, TEXTS, **fields) == close_to(by_hand)
    assert by_hand != close_to(embed(served, TEXTS, prompt_name=""))


def test_truncation_on_the_left_spares_the_prompt(served):
    cut = embed(served, "owl " * 2000 + "a cat", truncate_prompt_tokens=6, truncation_side="left")
    assert cut == close_to(embed(served, "a cat"))


def test_text_is_lower_cased_where_the_checkpoint_says_so(served):
    assert embed(served, "A SWALLOW") == close_to(embed(served, "a swallow"))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt_name": "qeury"}, "prompt_name"),
        ({"input_type": "image"}, "input_type"),
        ({"input_type": "query", "prompt_name": "passage"}, "input_type"),
        ({"input_type": "query", "input": [101, 102]}, "input_type"),
    ],
)
def test_prompt_that_cannot_be_applied_is_refused(served, fields, param):
    reply = served.http.post(
        "/v1/embeddings", json={"model": served.model, "input": "Hi", **fields}
    )
    assert refusal(reply)[::2] == (400, param)


@pytest.mark.parametrize(
    ("fields", "texts"), [({}, TEXTS), ({"max_tokens_per_doc": 1}, ["A", "Trout"])]
)
def test_cosine_scores_use_the_query_and_document_prompts(served, fields, texts):
    [query] = embed(served, "Which bird?", prompt_name="query")
    documents = embed(served, texts, prompt_name="passage")
    cosines = [sum(a * b for a, b in zip(query, each, strict=True)) for each in documents]
    assert score(served, served.model, "Which bird?", **fields) == pytest.approx(cosines, abs=1e-4)


def test_cross_encoder_puts_its_prompt_before_the_query(served, folders):
    def logits(query, **fields):
        return score(served, folders["reranker"], query, use_activation=False, **fields)

    assert logits("Which bird?") == pytest.approx(logits("Find: Which bird?", prompt_name=""))
    assert max(logits("Which bird?")) < 0 < min(score(served, folders["reranker"], "Which bird?"))


def assert_vectors_are_sentence_transformers(server, folder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder, device="cpu")
    assert embed(server, TEXTS, model=folder) == close_to(model.encode(TEXTS))
    for name in PROMPTS:
        theirs = model.encode(TEXTS, prompt_name=name)
        assert embed(server, TEXTS, model=folder, prompt_name=name) == close_to(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prompted", "pooled"])
def test_vectors_match_sentence_transformers(served, folders, name):
    assert_vectors_are_sentence_transformers(served, folders[name])


@pytest.mark.slow
def test_scores_match_sentence_transformers(served, folders, tmp_path):
    from sentence_transformers import CrossEncoder

    # It reads a cross-encoder's prompts only from a checkpoint that lists its modules.
    CrossEncoder(MARCO, device="cpu", prompts=PROMPTS, default_prompt_name="query").save(
        str(tmp_path)
    )
    theirs = CrossEncoder(str(tmp_path), device="cpu").predict([("Bird?", t) for t in TEXTS])
    ours = score(served, folders["reranker"], "Bird?", use_activation=False)
    assert ours == pytest.approx(theirs.tolist(), abs=1e-3)


@pytest.mark.slow
def test_vllm_pools_by_a_mode_that_it_cannot_read_itself(tmp_path):
    edits = {
        SETTINGS: {"prompts": PROMPTS, "default_prompt_name": "query"},
        POOLING: {"pooling_mode_mean_tokens": False, "pooling_mode": ["mean"]},
    }
    with Server(variant(tmp_path / "m", MINILM, edits), engine="vllm") as server:
        assert_vectors_are_sentence_transformers(server, server.model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pooling", "cause"),
    [
        ({"pooling_mode": "mean_sqrt_len_tokens"}, "pooling is mean_sqrt_len_tokens"),
        ({"pooling_mode_max_tokens": True}, "pooling is max and mean"),
        ({"include_prompt": False}, "include_prompt"),
    ],
)
def test_vllm_does_not_start_with_a_pooling_that_it_lacks(tmp_path, pooling, cause):
    require_vllm()
    edits = {SETTINGS: {"prompts": PROMPTS, "default_prompt_name": "query"}, POOLING: pooling}
    done = endturn("serve", variant(tmp_path / "m", MINILM, edits), "--engine", "vllm", "--port", 0)
    assert done.returncode != 0
    assert cause in done.stderr
    assert "--engine transformers" in done.stderr
