"""LoRA adapters on vLLM."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.support import models
from tests.support.server import Server, endturn, events, refusal

LAYER = "model.layers.0.mlp.down_proj"
TOLERANCE = 5e-3
PROMPT = [models.CAT, models.DOG]


def write_adapter(folder, checkpoint, seed):
    """Return the best logprob of the model with the adapter merged into it."""
    folder.mkdir(parents=True)
    torch.manual_seed(seed)
    down, up = torch.randn(8, 128), torch.randn(64, 8)
    weights = {"lora_A": down, "lora_B": up}
    save_file(
        {f"base_model.model.{LAYER}.{name}.weight": value for name, value in weights.items()},
        folder / "adapter_model.safetensors",
    )
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return best_logprob(checkpoint, up @ down)


def best_logprob(checkpoint, change=0):
    model = AutoModelForCausalLM.from_pretrained(checkpoint).requires_grad_(False)
    model.get_submodule(LAYER).weight += change
    return float(model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).max())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def expected(folder, tiny_checkpoint):
    places = {"tuned": "outside", "one": "open/one", "two": "open/team/two"}
    found = {"base": best_logprob(tiny_checkpoint)}
    for seed, (name, place) in enumerate(places.items(), start=1):
        found[name] = write_adapter(folder / place, tiny_checkpoint, seed)
    ordered = sorted(found.values())
    assert all(b - a > 2 * TOLERANCE for a, b in itertools.pairwise(ordered))
    return found


@pytest.fixture(scope="module")
def adapting(folder, expected, tiny_checkpoint):
    flags = ["--lora-modules", f"tuned={folder / 'outside'}", "--served-model-name", "base"]
    flags += ["--runtime-lora-dir", folder / "open", "--max-runtime-loras", 2]
    with Server(tiny_checkpoint, *flags, "--max-model-len", 256, engine="vllm") as server:
        yield server


def load(server, name, path, **fields):
    body = {"lora_name": name, "lora_path": str(path), **fields}
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def listed(server):
    return [model.id for model in server.client.models.list()]


def logprob(server, name):
    server.model = name
    reply = server.complete(PROMPT, max_tokens=1, logprobs=0)
    assert reply.model == name
    return pytest.approx(reply.choices[0].logprobs.token_logprobs[0], abs=TOLERANCE)


@pytest.mark.slow
def test_adapter_is_listed_chosen_by_model_and_applied(adapting, expected):
    assert listed(adapting) == ["base", "tuned"]
    assert adapting.client.models.retrieve("tuned").parent == "base"
    for name in ("base", "tuned"):
        assert logprob(adapting, name) == expected[name]


@pytest.mark.slow
def test_adapter_is_loaded_replaced_and_unloaded(adapting, expected, folder):
    assert load(adapting, "new", "one").text == "Success: LoRA adapter 'new' added successfully."
    assert listed(adapting) == ["base", "tuned", "new"]
    assert logprob(adapting, "new") == expected["one"]
    for taken in ("new", "base"):
        assert refusal(load(adapting, taken, "team/two")) == (400, "invalid_value", "lora_name")
    assert load(adapting, "base", "one", load_inplace=True).status_code == 400
    assert load(adapting, "new", folder / "open/team/two", load_inplace=True).is_success
    assert logprob(adapting, "new") == expected["two"]

    assert load(adapting, "second", "one").is_success
    assert refusal(load(adapting, "third", "one")) == (400, "limit_exceeded", "lora_name")
    assert [unload(adapting, name).status_code for name in ("new", "second", "new")] == [
        200,
        200,
        404,
    ]
    assert listed(adapting) == ["base", "tuned"]
    assert refusal(adapting.post_chat(model="new")) == (404, "model_not_found", "model")


@pytest.mark.slow
def test_only_the_named_folder_is_open(adapting, folder):
    (folder / "open/link").symlink_to(folder / "outside")
    for path in ("../outside", folder / "outside", "link", "team", "absent", "a\0b", "x" * 5000):
        assert refusal(load(adapting, "new", path)) == (404, "adapter_not_found", "lora_path")


@pytest.mark.slow
def test_damaged_adapter_is_refused_and_harms_nothing(adapting, expected, folder):
    damaged = shutil.copytree(folder / "open/one", folder / "open/damaged")
    (damaged / "adapter_model.safetensors").write_bytes(b"cut short")
    assert load(adapting, "new", "one").is_success
    refused = load(adapting, "new", "damaged", load_inplace=True)
    assert refusal(refused) == (400, "invalid_value", "lora_path")
    assert logprob(adapting, "new") == expected["one"]
    assert unload(adapting, "new").is_success


@pytest.mark.slow
def test_evicted_adapter_comes_back_though_its_files_are_gone(adapting, expected, folder):
    passing = shutil.copytree(folder / "open/one", folder / "open/passing")
    assert load(adapting, "new", "passing").is_success
    shutil.rmtree(passing)
    assert logprob(adapting, "tuned") == expected["tuned"]  # vLLM holds one at a time.
    assert logprob(adapting, "new") == expected["one"]
    assert unload(adapting, "new").is_success


@pytest.mark.slow
def test_stream_outlives_its_adapters_unloading(adapting):
    assert load(adapting, "new", "one").is_success
    body = {"model": "new", "prompt": PROMPT, "max_tokens": 200, "ignore_eos": True}
    body["temperature"] = 0
    whole = adapting.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    with adapting.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as stream:
        assert unload(adapting, "new").is_success
        stream.read()
    assert "".join(json.loads(e)["choices"][0]["text"] for e in events(stream)[:-1]) == whole


def test_routes_are_off_by_default(transformers_server):
    for response in load(transformers_server, "a", "b"), unload(transformers_server, "a"):
        assert refusal(response) == (404, "route_not_found", None)
        assert "--runtime-lora-dir" in response.text


def test_adapters_need_vllm(tiny_checkpoint):
    result = endturn(
        "serve", tiny_checkpoint, "--port", 0, "--engine", "transformers", "--lora-modules", "a=b"
    )
    assert (result.returncode, "--lora-modules needs --engine vllm" in result.stderr) == (2, True)
