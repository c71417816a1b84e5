"""LoRA adapters on vLLM."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.server import Server, endturn

LAYER = "model.layers.0.mlp.down_proj"


@pytest.mark.slow
def test_adapter_is_listed_chosen_by_model_and_applied(tmp_path, tiny_checkpoint):
    torch.manual_seed(1)
    down, up = torch.randn(8, 128), torch.randn(64, 8)
    weights = {"lora_A": down, "lora_B": up}
    save_file(
        {f"base_model.model.{LAYER}.{name}.weight": value for name, value in weights.items()},
        tmp_path / "adapter_model.safetensors",
    )
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint).requires_grad_(False)
    prompt = [models.CAT, models.DOG]

    def best_logprob():
        return float(model(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max())

    expected = {"base": best_logprob()}
    model.get_submodule(LAYER).weight += up @ down
    expected["tuned"] = best_logprob()
    assert abs(expected["base"] - expected["tuned"]) > 0.02

    flags = ["--lora-modules", f"tuned={tmp_path}", "--served-model-name", "base"]
    with Server(tiny_checkpoint, *flags, "--max-model-len", 256, engine="vllm") as server:
        assert [listed.id for listed in server.client.models.list()] == ["base", "tuned"]
        for server.model, logprob in expected.items():
            reply = server.complete(prompt, max_tokens=1, logprobs=0)
            assert reply.model == server.model
            assert reply.choices[0].logprobs.token_logprobs == [pytest.approx(logprob, abs=5e-3)]


def test_adapters_need_vllm(tiny_checkpoint):
    result = endturn(
        "serve", tiny_checkpoint, "--port", 0, "--engine", "transformers", "--lora-modules", "a=b"
    )
    assert (result.returncode, "--lora-modules needs --engine vllm" in result.stderr) == (2, True)
