"""A checkpoint's task is found, or the start stops with its name."""

import json

import pytest

from endturn.core.errors import SetupError
from endturn.model.heads import OtherHead, read_head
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
    config = {"architectures": [architecture], "model_type": model_type, **more}
    with pytest.raises(SetupError, match=f"task is {task}.*--engine vllm"):
        read_head(tmp_path, config, {})
    assert read_head(tmp_path, config, {}, any_task=True) == OtherHead()


def test_late_interaction_is_left_to_vllm_but_an_unknown_layer_after_pooling_is_not(tmp_path):
    def read(*kinds):
        modules = [{"type": kind, "path": kind} for kind in kinds]
        (tmp_path / "modules.json").write_text(json.dumps(modules))
        return read_head(tmp_path, {}, {}, any_task=True)

    assert read("Transformer", "Dense") == OtherHead()
    with pytest.raises(SetupError, match="LayerNorm"):  # vLLM would skip it.
        read("Transformer", "Pooling", "LayerNorm")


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
