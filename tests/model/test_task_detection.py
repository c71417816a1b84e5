"""A checkpoint's task is found, or the start stops with its name."""

import json

import pytest

from endturn.core.errors import SetupError
from endturn.model.heads import read_head
from tests.support.server import endturn


@pytest.mark.parametrize(
    ("architecture", "model_type", "more", "task"),
    [
        ("BertForSequenceClassification", "bert", {"num_labels": 3}, "sequence classification"),
        ("BertForTokenClassification", "bert", {}, "token classification"),
        ("RobertaForMaskedLM", "roberta", {}, "masked lm"),
        ("Wav2Vec2ForCTC", "wav2vec2", {}, "ctc"),
        ("Qwen2ForRewardModel", "qwen2", {}, "reward model"),
        ("T5ForConditionalGeneration", "t5", {"is_encoder_decoder": True}, "sequence-to-sequence"),
        ("BertModel", "bert", {}, "feature extraction"),
        ("CLIPModel", "clip", {}, "feature extraction"),
    ],
)
def test_other_task_is_named(tmp_path, architecture, model_type, more, task):
    with pytest.raises(SetupError, match=f"task is {task}"):
        read_head(tmp_path, {"architectures": [architecture], "model_type": model_type, **more}, {})


@pytest.mark.parametrize(
    ("architecture", "model_type"),
    [
        ("GPT2LMHeadModel", "gpt2"),
        ("LlamaModel", "llama"),
        ("Gemma3ForConditionalGeneration", "gemma3"),
        ("NextMonthsChatModel", "next_month"),
    ],
)
def test_anything_that_may_generate_is_tried(tmp_path, architecture, model_type):
    config = {"architectures": [architecture], "model_type": model_type}
    assert read_head(tmp_path, config, {}) is None


def test_start_stops_in_one_line_even_with_no_tokenizer(tmp_path):
    config = {"architectures": ["ViTForImageClassification"], "model_type": "vit"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run = endturn("serve", tmp_path, "--port", 0, "--engine", "transformers")
    [line] = run.stderr.splitlines()
    assert (run.returncode, "task is image classification" in line) == (2, True)
