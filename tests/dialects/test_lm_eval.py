"""lm-evaluation-harness scores a task the same through endturn as with its own model."""

import json

import pytest

from tests.support.models import SMOL

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"q": "The capital of France is", "choices": ["Paris", "a small owl 🦉", "Madrid"], "a": 0},
    {"q": "Two plus two equals", "choices": ["five", "four", "twenty-two"], "a": 1},
    {"q": "Cats like to chase", "choices": ["invoices", "clouds of doubt", "mice"], "a": 2},
]


def score(folder, kind, **arguments):
    import lm_eval

    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(folder / "questions.jsonl")},
            "cache_dir": str(folder),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "a",
        "metric_list": [{"metric": "acc"}],
    }
    results = lm_eval.simple_evaluate(
        kind, arguments, tasks=[task], device="cpu", bootstrap_iters=0
    )
    return [pair for sample in results["samples"]["questions"] for pair in sample["filtered_resps"]]


def test_log_likelihoods_equal_the_harnesss_own(server, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")  # Otherwise each load is reported online.
    own = score(tmp_path, "hf", pretrained=SMOL, dtype="float32")
    url = f"{server.url}/v1/completions"
    served = score(tmp_path, "local-completions", model=server.model, base_url=url, tokenizer=SMOL)
    assert len(own) == 9
    assert [logprob for logprob, _ in served] == pytest.approx([lp for lp, _ in own], abs=1e-3)
    assert [is_greedy for _, is_greedy in served] == [is_greedy for _, is_greedy in own]
