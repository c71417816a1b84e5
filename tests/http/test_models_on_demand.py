"""Models with an idle timeout: they load at a request, take turns, and give their memory back."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import psutil
import pytest

from endturn import Model
from endturn.core.errors import SetupError
from tests.engines.vllm.test_adapters import TOLERANCE, write_adapter
from tests.http.test_several_models import PROMPT, folders, greedy, tokens_from  # noqa: F401
from tests.support import faulty, models
from tests.support.server import Server, endturn, refusal, wait_until

SHORT = {"max_tokens": 4, "temperature": 0}


def also(folder, name, **settings):
    return "--also", json.dumps({"model": str(folder), "served-model-name": name, **settings})


def states(server):
    return {model.id: model.status for model in server.client.models.list()}


def loads(server, name):
    return server.metric("endturn_model_loads_total", model_name=name)


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def server(folders, faults):  # noqa: F811
    flags = ["--served-model-name", "first", "--idle-timeout", "1h", "--max-loaded-models", 1]
    flags += also(folders["second"], "second", **{"max-model-len": 64})
    flags += also(folders["embedder"], "embedder", **{"idle-timeout": 0.5})
    flags += also(shutil.copytree(folders["second"], faults / "fragile"), "fragile")
    flags += ["--sse-keep-alive-interval", 0.1, "--max-concurrent-requests", 8]
    options = {"command": faulty.COMMAND, "env": {"FAULT_FOLDER": str(faults)}}
    with Server(folders["first"], *flags, **options) as server:
        yield server


@pytest.fixture
def slow_load(server, faults):
    """Hold up the load of 'second' until the returned function is called."""
    assert server.http.post("/v1/embeddings", json={"input": "a"}).is_success
    (faults / "delay").touch()
    yield (faults / "delay").unlink
    (faults / "delay").unlink(missing_ok=True)


def test_models_are_known_before_they_load_and_probes_load_none(server):
    for path in ("/health?strict", "/ready", "/health_generate", "/metrics", "/openapi.json"):
        assert server.http.get(path).is_success
    assert refusal(server.post_chat(model="embedder"))[1] == "unsupported_route"
    assert [(m.id, m.task, m.max_model_len, m.status) for m in server.client.models.list()] == [
        ("first", "generate", 8192, "unloaded"),
        ("second", "generate", 64, "unloaded"),
        ("embedder", "embed", 8192, "unloaded"),
        ("fragile", "generate", 8192, "unloaded"),
    ]


def test_competing_requests_get_their_own_models_answers_in_one_turn_each(server, folders):  # noqa: F811
    expected = {name: greedy(folders[name]) for name in ("first", "second")}
    names = [*expected] * 4
    with ThreadPoolExecutor(len(names)) as pool:
        answers = list(pool.map(lambda name: tokens_from(server, name), names))
    assert answers == [expected[name] for name in names]
    assert [loads(server, name) for name in expected] == [1, 1]
    assert sorted(states(server)[name] for name in expected) == ["ok", "unloaded"]
    assert '"load_wait_s"' in server.log


def test_idle_model_is_unloaded_however_often_it_is_probed(server):
    assert server.http.post("/v1/embeddings", json={"input": "a"}).is_success

    def is_unloaded():
        assert server.http.get("/health_generate").is_success
        return states(server)["embedder"] == "unloaded"

    wait_until(is_unloaded, "it is unloaded")
    assert server.metric("endturn_model_loaded") == 0


def test_waiting_requests_get_keep_alives_hold_places_and_may_leave(server, slow_load):
    ask = {"model": "second", "extra_body": {"temperature": 0}}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, **ask}
    claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    body = {"model": "second", "prompt": "a", "stream": True, **SHORT}
    with (
        claude.messages.stream(**chat) as message,
        server.client.responses.stream(input="Hi", max_output_tokens=16, **ask) as response,
        server.http.stream("POST", "/v1/completions", json=body | {"n": 2}) as completion,
        server.http.stream("POST", "/v1/completions", json=body | {"prompt": "a " * 99}) as long,
    ):
        lines = completion.iter_lines()
        assert next(lines) == ": keep-alive"
        queued = server.client.responses.create(
            input="Hi", max_output_tokens=16, background=True, **ask
        )
        with server.open_post("/v1/completions", body | {"n": 2, "stream": False}):
            wait_until(lambda: server.metric("endturn_requests_running") == 6, "it waits")
            assert server.http.post("/tokenize", json=body | {"stream": None}).status_code == 429
        wait_until(lambda: server.metric("endturn_requests_running") == 5, "it has left")
        assert states(server)["second"] == "loading"
        slow_load()
        assert [line for line in lines if line][-1] == "data: [DONE]"
        assert b"context_length_exceeded" in long.read()
        late = message.get_final_message(), list(response)[-1].response
    prompt = server.client.responses.create(input="Hi", max_output_tokens=16, **ask)
    whole = claude.messages.create(**chat)
    assert (late[0].content[0].text, late[0].usage.output_tokens) == (whole.content[0].text, 4)
    wait_until(lambda: server.client.responses.retrieve(queued.id).usage, "it has run")
    for each in (late[1], server.client.responses.retrieve(queued.id)):
        assert (each.output_text, each.temperature) == (prompt.output_text, 0)
        assert each.usage.total_tokens == prompt.usage.total_tokens


@pytest.mark.slow
def test_batch_and_tokenizer_wait_for_their_models(server):
    bodies = [{"model": name, "prompt": "a", **SHORT} for name in ("first", "second")]
    requests = [{"custom_id": b["model"], "url": "/v1/completions", "body": b} for b in bodies]
    content = "".join(json.dumps({"method": "POST", **each}) + "\n" for each in requests)
    file = server.client.files.create(file=("in.jsonl", content.encode()), purpose="batch")
    batch = server.client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    wait_until(lambda: server.client.batches.retrieve(batch.id).status == "completed", "it ends")
    assert server.client.batches.retrieve(batch.id).request_counts.completed == 2
    reply = server.http.post("/tokenize", json={"model": "first", "prompt": " cat"})
    assert reply.json()["tokens"] == [models.CAT]


@pytest.mark.slow
def test_failed_load_and_dead_engine_say_why_and_are_tried_again(server, faults):
    weights = faults / "fragile/model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:1000])
    refused = server.post_chat(model="fragile")
    assert refusal(refused) == (503, "engine_unavailable", None)
    assert "cut short or damaged" in refused.text
    assert (states(server)["fragile"], refused.headers["retry-after"]) == ("failed", "2")
    assert server.http.get("/health?strict").is_success
    weights.write_bytes(whole)
    wait_until(lambda: server.post_chat(model="fragile").is_success, "it is tried again")

    (faults / "die").touch()
    assert server.post_chat(model="fragile").status_code == 503
    (faults / "die").unlink()
    wait_until(lambda: server.post_chat(model="fragile").is_success, "it is started again")
    assert (states(server)["fragile"], loads(server, "fragile")) == ("ok", 2)


@pytest.mark.slow
def test_model_that_can_sleep_wakes_without_a_load_or_else_loads_again(server, faults, slow_load):
    def give_way():
        assert server.post_chat(model="first").is_success
        (faults / "sleep").touch()
        assert server.http.post("/v1/embeddings", json={"input": "a"}).is_success
        (faults / "sleep").unlink()
        assert states(server)["first"] == "asleep"

    slow_load()
    give_way()
    (faults / "delay").touch()  # A load would now never end.
    give_way()
    slow_load()
    (faults / "die").touch()
    assert server.http.post("/tokenize", json={"model": "first", "prompt": "a"}).is_success
    (faults / "die").unlink()
    assert "'first' did not wake" in server.log


def test_option_is_refused_by_name_where_it_cannot_apply():
    with pytest.raises(SetupError, match="idle_timeout applies to a server"):
        Model(models.SMOL, idle_timeout=60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--api-server-count", 2], "--idle-timeout needs one front end"),
        (["--engine", "remote", "--base-url", "http://127.0.0.1:9"], "--idle-timeout does not"),
        (["--engine", "transformers", "--max-model-len", "1M"], "is above this model's context"),
        (["--engine", "transformers", "--also", "./absent"], "./absent"),
    ],
)
def test_mistake_that_needs_no_load_stops_the_start(tiny_checkpoint, flags, reason):
    done = endturn("serve", tiny_checkpoint, "--port", 0, "--idle-timeout", 60, *flags)
    assert done.returncode == 2
    assert reason in done.stderr


@pytest.mark.slow
def test_reload_starts_a_failed_model_again_and_a_failed_load_changes_nothing(folders, tmp_path):  # noqa: F811
    config = tmp_path / "serve.yaml"
    broken = shutil.copytree(folders["second"], tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"")
    second = {"model": str(folders["second"]), "served-model-name": "second"}

    def reload(*entries):
        config.write_text(json.dumps({"also": entries}))
        return server.http.post("/admin/reload")

    config.write_text("{}")
    flags = ["--served-model-name", "first", "--config", config]
    options = {"command": faulty.COMMAND, "env": {"FAULT_FOLDER": str(tmp_path)}, "key": "secret"}
    with Server(folders["first"], *flags, **options) as server:
        assert server.post_chat().is_success
        assert "model_name" not in server.http.get("/metrics").text
        assert "cut short or damaged" in reload(second, {"model": str(broken)}).text
        assert states(server) == {"first": "ok"}
        wait_until(lambda: "'second' is unloaded" in server.log, "what did load is closed")

        assert reload(second).json()["models"]["added"] == ["second"]
        assert tokens_from(server, "second") == greedy(folders["second"])
        assert server.metric("endturn_generated_tokens_total", model_name="second") == 6
        (tmp_path / "die").touch()
        assert server.post_chat(model="first").status_code == 503
        (tmp_path / "die").unlink()
        wait_until(lambda: states(server)["first"] == "failed", "the failure is seen")
        assert reload(second).json()["models"]["replaced"] == ["first"]
        assert tokens_from(server, "first") == greedy(folders["first"])

        assert reload(second | {"idle-timeout": 60}).is_success
        assert states(server) == {"first": "ok", "second": "unloaded"}
        assert tokens_from(server, "second") == greedy(folders["second"])


@pytest.mark.slow
def test_hundred_swaps_leave_no_process_thread_file_or_memory(folders):  # noqa: F811
    flags = ["--served-model-name", "first", "--idle-timeout", 0.001, "--max-loaded-models", 1]
    with Server(folders["first"], *flags, *also(folders["second"], "second")) as server:
        process = psutil.Process(server.process.pid)
        expected = {name: greedy(folders[name]) for name in ("first", "second")}

        def swap(count):
            for name in [*expected] * (count // 2):
                assert tokens_from(server, name) == expected[name]
            wait_until(lambda: set(states(server).values()) == {"unloaded"}, "both are unloaded")
            time.sleep(2)  # What a closed model leaves is collected a moment later.
            counts = len(server.descendants()), process.num_threads(), process.num_fds()
            return counts, process.memory_info().rss / 2**20

        (processes, threads, files), memory = swap(6)
        after, memory_after = swap(94)
        print(f"{(processes, threads, files)} -> {after}, {memory:.0f} -> {memory_after:.0f} MiB")
        assert loads(server, "first") + loads(server, "second") == 100
        assert after[0] == processes
        assert after[1] <= threads + 4  # The event loop's pool of threads grows as it is used.
        assert after[2] <= files + 2
        assert memory_after < memory + 100  # One model and its tokenizers take more than 25 MiB.


@pytest.mark.slow
def test_vllm_model_gives_way_and_comes_back_with_its_adapter(folders, tmp_path):  # noqa: F811
    tuned = write_adapter(tmp_path / "tuned", folders["first"], seed=1)
    flags = ["--served-model-name", "first", "--idle-timeout", "1h", "--max-model-len", 256]
    flags += ["--runtime-lora-dir", tmp_path, "--max-loaded-models", 1]
    flags += also(folders["second"], "second", engine="transformers")
    flags += also(models.MINILM, "vectors")

    def best_logprob():
        body = {"model": "tuned", "prompt": PROMPT, "max_tokens": 1, "logprobs": 0}
        reply = server.http.post("/v1/completions", json=body | {"temperature": 0}).json()
        return reply["choices"][0]["logprobs"]["token_logprobs"][0]

    def cores():
        return [process for process in server.descendants() if "EngineCor" in process.name()]

    with Server(folders["first"], *flags, engine="vllm") as server:
        assert [(m.task, m.max_model_len) for m in server.client.models.list()] == [
            ("generate", 256),
            ("generate", 8192),
            ("embed", 256),
        ]
        assert not cores()
        assert "--idle-timeout" in server.http.post("/sleep?model=first").text
        body = {"lora_name": "tuned", "lora_path": "tuned"}
        assert server.http.post("/v1/load_lora_adapter", json=body).is_success
        assert best_logprob() == pytest.approx(tuned, abs=TOLERANCE)
        assert len(cores()) == 1
        assert tokens_from(server, "second") == greedy(folders["second"])
        assert (states(server)["tuned"], cores()) == ("unloaded", [])
        body = {"model": "first", "query": "a", "items": ["b"], "label_token_ids": PROMPT}
        assert server.http.post("/generative_scoring", json=body).is_success
        assert best_logprob() == pytest.approx(tuned, abs=TOLERANCE)
