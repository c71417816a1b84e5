"""Several models behind one URL."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import yaml
from transformers import AutoModel, AutoModelForCausalLM

from tests.support import faulty, models
from tests.support.server import Server, endturn, refusal, wait_until
from tests.upstreams.upstream import MockUpstream

PROMPT = [models.CAT, models.DOG]
KEYS = {"plain": "key-0", "search": "key-1", "support": "key-2"}


@pytest.fixture(scope="module")
def folders(tiny_checkpoint, tmp_path_factory):
    other = models.write_tiny(tmp_path_factory.mktemp("other"), hidden_size=32)
    embedder = models.write_tiny(tmp_path_factory.mktemp("embedder"), hidden_size=16)
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "pooling"}]
    (embedder / "modules.json").write_text(json.dumps(modules))
    (embedder / "pooling").mkdir()
    (embedder / "pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return {"first": tiny_checkpoint, "second": other, "embedder": embedder}


@pytest.fixture(scope="module")
def remote():
    with MockUpstream() as upstream:
        yield upstream
        upstream.shutdown()


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def several(folders, remote, faults):
    far = {"engine": "remote", "base-url": remote.url, "upstream-key-env": "FAR_KEY"}
    config = {
        "named-api-key": {"search": KEYS["search"], "support": "${SUPPORT_KEY}"},
        "models": [
            {"model": str(folders["second"]), "served-model-name": "second", "max-model-len": 64},
            {"model": "far", **far},
        ],
    }
    (faults / "serve.yaml").write_text(yaml.dump(config))
    embedder = {"model": str(folders["embedder"]), "served-model-name": ["embedder", "any-*"]}
    flags = ["--config", faults / "serve.yaml", "--also", json.dumps(embedder)]
    flags += ["--served-model-name", "first", "any-*"]
    env = {"FAULT_FOLDER": str(faults), "SUPPORT_KEY": KEYS["support"], "FAR_KEY": "key-3"}
    env["OPENAI_API_KEY"] = "for-another-host"
    options = {"command": faulty.COMMAND, "env": env, "key": KEYS["plain"]}
    with Server(folders["first"], *flags, **options) as server:
        yield server


def greedy(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=6)[0, len(PROMPT) :].tolist()


def tokens_from(server, name):
    body = {"model": name, "prompt": PROMPT, "max_tokens": 6, "temperature": 0}
    reply = server.http.post("/v1/completions", json=body | {"return_token_ids": True}).json()
    assert reply["model"] == name
    return reply["choices"][0]["token_ids"]


def embed(server, key="plain", **fields):
    body = {"input": PROMPT, **fields}
    return server.http.post("/v1/embeddings", json=body, headers={"x-api-key": KEYS[key]})


def log_lines(server):
    return [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]


def test_one_list_has_each_model_and_its_task(several):
    assert [(m.id, m.task, m.max_model_len) for m in several.client.models.list()] == [
        ("first", "generate", 8192),
        ("second", "generate", 64),
        ("far", "generate", None),
        ("embedder", "embed", 8192),
    ]
    assert """/v1/embeddings -H "Authorization: Bearer $ENDTURN_API_KEY" -d '{"model": "emb""" in (
        several.log
    )


def test_each_request_gets_its_own_models_answer(several, folders):
    expected = {name: greedy(folders[name]) for name in ("first", "second")}
    assert expected["first"] != expected["second"]
    names = [*expected] * 4
    with ThreadPoolExecutor(len(names)) as pool:
        answers = list(pool.map(lambda name: tokens_from(several, name), names))
    assert answers == [expected[name] for name in names]


@pytest.mark.parametrize(("name", "kind"), [("embedder", "list"), ("first", "response")])
def test_invocation_goes_to_the_route_of_its_models_task(several, name, kind):
    body = {"model": name, "input": "Hi", **({"max_output_tokens": 16} if name == "first" else {})}
    assert several.http.post("/invocations", json=body).json()["object"] == kind


def test_remote_model_gets_its_own_key(several, remote):
    assert several.post_chat(model="far").json()["choices"][0]["message"]["content"] == "Hello"
    assert remote.received[-1].headers["authorization"] == "Bearer key-3"


def test_model_may_be_left_out_where_only_one_can_serve(several, folders):
    reply = embed(several).json()
    hidden = AutoModel.from_pretrained(folders["embedder"])(torch.tensor([PROMPT]))[0]
    assert reply["model"] == "embedder"
    assert reply["data"][0]["embedding"] == pytest.approx(hidden[0].mean(0).tolist(), abs=1e-4)
    refused = several.post_chat()
    assert refusal(refused) == (400, "missing_parameter", "model")
    assert "'first', 'second', 'far'." in refused.text


def test_wrong_model_is_told_the_right_ones(several):
    wrong, unknown = embed(several, model="first"), embed(several, model="ada")
    assert refusal(wrong) == (400, "unsupported_route", None)
    assert refusal(unknown) == (404, "model_not_found", "model")
    assert "Use 'embedder'" in wrong.text
    assert "Use 'embedder'" in unknown.text


def test_route_decides_between_two_models_with_one_pattern(several):
    assert several.post_chat(model="any-name").json()["model"] == "any-name"
    assert embed(several, model="any-name").json()["model"] == "any-name"


def test_each_model_has_its_own_tokenizer_and_parameters(several):
    tokenized = several.http.post("/tokenize", json={"model": "second", "prompt": "Hi"})
    assert tokenized.json()["max_model_len"] == 64
    assert several.http.get("/v1/parameters?model=far").json()["engine"] == "remote"


def test_usage_is_counted_and_logged_by_model_and_key(several):
    headers = {"Authorization": f"Bearer {KEYS['support']}", "X-Request-Id": "counted"}
    before = several.metric("endturn_generated_tokens_total", model_name="first")
    usage = several.post_chat(headers, model="second", max_tokens=3).json()["usage"]
    [line] = wait_until(
        lambda: [line for line in log_lines(several) if line["request_id"] == "counted"], "logged"
    )
    assert (line["model"], line["key"]) == ("second", "support")
    labels = {"key": "support", "model_name": "second"}
    assert several.metric("endturn_key_prompt_tokens_total", **labels) == usage["prompt_tokens"]
    assert several.metric("endturn_key_generated_tokens_total", **labels) == 3
    assert several.metric("endturn_key_requests_total", status="200") == 1
    assert several.metric("endturn_generated_tokens_total", model_name="second") >= 3
    assert several.metric("endturn_generated_tokens_total", model_name="first") == before
    shown = several.log + several.http.get("/metrics").text
    assert not any(key in shown for key in KEYS.values())


def test_one_models_failure_is_its_own(several, faults):
    """It comes last, since the model stays dead."""
    (faults / "die").touch()
    assert several.post_chat(model="second").status_code == 503
    (faults / "die").unlink()
    refused = several.post_chat(model="second")
    assert refusal(refused) == (503, "engine_unavailable", None)
    assert "The model 'second' has failed." in refused.text
    assert several.post_chat(model="first").is_success
    assert embed(several).is_success
    assert [m.id for m in several.client.models.list() if m.status == "failed"] == ["second"]
    assert [several.metric("endturn_model_up", model_name=n) for n in ("first", "second")] == [1, 0]
    assert several.http.get("/ready").json() == {"status": "degraded"}
    assert several.http.get("/health?strict").status_code == 503


@pytest.mark.slow
def test_stalled_model_fails_alone_and_the_last_failure_ends_the_server(folders, tmp_path):
    first, second = str(folders["first"]), str(folders["second"])
    options = {"command": faulty.COMMAND, "env": {"FAULT_FOLDER": str(tmp_path)}}
    with Server(first, "--also", second, "--stall-timeout", 3, **options) as server:
        assert server.post_chat(model=second).is_success
        (tmp_path / "freeze").touch()
        message = server.post_chat(model=second).json()["error"]["message"]
        assert message.startswith(f"The model '{second}' has failed. The engine made no progress")
        (tmp_path / "freeze").unlink()
        assert server.post_chat(model=first).is_success
        (tmp_path / "die").touch()
        assert server.post_chat(model=first).status_code == 503
        assert server.process.wait(30) == 1


@pytest.mark.slow
def test_start_names_the_model_that_stopped_it(folders):
    second = json.dumps({"model": str(folders["second"]), "max-model-len": "1M"})
    flags = ["--engine", "transformers", "--port", 0, "--also", second]
    done = endturn("serve", folders["first"], *flags, timeout=300)
    assert done.returncode == 2
    assert f"endturn: Model '{folders['second']}': " in done.stderr


@pytest.mark.slow
def test_two_vllm_engines_share_memory_keep_their_series_and_fail_apart(folders):
    entry = {"model": str(folders["second"]), "served-model-name": "second", "max-model-len": 256}
    flags = ["--served-model-name", "first", "--max-model-len", 256, "--also"]
    flags += [json.dumps(entry | {"kv-cache-memory-bytes": "64M"})]
    flags += ["--kv-cache-memory-bytes", "64M"]
    env = {"VLLM_CPU_KVCACHE_SPACE": None}
    with Server(folders["first"], *flags, engine="vllm", env=env) as server:
        for name in ("first", "second"):
            assert f"'{folders[name]}' gets --gpu-memory-utilization 0." in server.log
            assert tokens_from(server, name) == greedy(folders[name])
            assert server.metric("vllm:generation_tokens_total", model_name=name) == 6
        types = [line for line in server.http.get("/metrics").iter_lines() if "# TYPE" in line]
        assert len(types) == len(set(types))

        cores = [process for process in server.descendants() if "EngineCor" in process.name()]
        max(cores, key=lambda core: core.create_time()).kill()
        wait_until(lambda: not server.metric("endturn_model_up", model_name="second"), "it is seen")
        assert "The model 'second' has failed." in server.post_chat(model="second").text
        assert tokens_from(server, "first") == greedy(folders["first"])
