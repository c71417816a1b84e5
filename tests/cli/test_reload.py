"""SIGHUP and `POST /admin/reload` put a changed config in force, whole or not at all."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support import models
from tests.support.gguf import find_tool
from tests.support.reloading import OPERATOR, ReloadingServer, bearer, finished
from tests.support.server import (
    ENGINE_FLAGS,
    PLAIN,
    Server,
    environment,
    free_port,
    refusal,
    wait_until,
)

HEALTHY = "endturn_config_last_reload_successful"
WEB = {"named-api-key": {"web": "web-secret"}}
NO_MODELS = {"added": [], "replaced": [], "removed": []}


@pytest.fixture(scope="module")
def started(tiny_checkpoint, tmp_path_factory):
    """It starts with one owner, whose caches have no scope."""
    folder, flags = tmp_path_factory.mktemp("reload"), ("--served-model-name", "first")
    env = {"ENDTURN_MAX_STOP_STRINGS": "2"}
    with ReloadingServer(
        tiny_checkpoint, folder, {"max-store-bytes": "4M"}, *flags, env=env
    ) as server:
        yield server


@pytest.fixture
def server(started):
    yield started
    started.reload({})
    wait_until(lambda: not started.metric("endturn_requests_running"), "the server is idle")


def complete(server, secret=OPERATOR, **fields):
    body = {"prompt": "a", "max_tokens": 1, **fields}
    return server.http.post("/v1/completions", json=body, headers=bearer(secret))


def cached(server, secret):
    usage = complete(server, secret, prompt=list(range(100, 300))).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_key_that_takes_the_only_keys_place_does_not_inherit_its_cache(server):
    cached(server, OPERATOR)
    assert cached(server, OPERATOR) > 0
    try:
        assert server.reload({"api-key": "heir-secret"})["models"] == NO_MODELS
        assert cached(server, "heir-secret") == 0
        assert cached(server, "heir-secret") > 0
    finally:
        server.hang_up({})
    assert server.reload(WEB)["models"] == NO_MODELS
    assert cached(server, "web-secret") == 0


def test_keys_change_at_once_on_a_kept_connection_while_a_stream_goes_on(server):
    assert server.status_for("web-secret") == 401
    assert server.reload(WEB)["keys"] == {"added": ["web"], "changed": [], "removed": []}
    kept = httpx.Client(base_url=server.url, headers=bearer("web-secret"))
    with kept, server.streaming("web-secret"):
        before = kept.get("/v1/models")
        line = server.hang_up({"named-api-key": {"jobs": "jobs-secret"}})
        after = kept.get("/v1/models")
        assert after.extensions["network_stream"] is before.extensions["network_stream"]
        assert (before.status_code, after.status_code) == (200, 401)
        assert server.metric("endturn_requests_running") == 1
    assert server.status_for("jobs-secret") == 200
    assert line["changed"] == ["--named-api-key"]
    assert line["keys"] == {"added": ["jobs"], "removed": ["web"]}
    assert server.reload({"named-api-key": {"jobs": "new-secret"}})["keys"]["changed"] == ["jobs"]
    assert "-secret" not in server.log


def test_lower_limit_counts_the_requests_that_are_open(server):
    with server.streaming():
        report = server.reload({"max-concurrent-requests": 1})
        assert report["changed"] == ["--max-concurrent-requests"]
        assert refusal(complete(server))[:2] == (429, "overloaded")
        server.reload({"max-concurrent-requests": 2})
        assert complete(server).status_code == 200
        server.reload({"max-concurrent-requests": 1})
    wait_until(lambda: complete(server).status_code == 200, "the stream's place is free")


def test_new_timeout_holds_on_a_connection_that_was_open(server):
    with server.connect() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 200"
        server.reload({"body-timeout": 0.5})
        connection.settimeout(25)  # The default would take longer.
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
            b"x-api-key: %b\r\n\r\n" % OPERATOR.encode()
        )
        while connection.recv(4096):
            pass


def test_settings_that_are_not_in_force_are_named_and_the_rest_apply(server):
    changes = {"root-path": "/x", "max-store-age": 1, "max-stop-strings": 9, "max-messages": 1}
    for changed in (["--max-messages"], []):
        report = server.reload(changes)
        assert report["changed"] == changed
        assert report["needs_restart"] == ["--max-store-age", "--root-path"]
        assert report["overridden"] == ["--max-stop-strings"]
    assert server.reload_lines[-1]["needs_restart"] == report["needs_restart"]
    assert refusal(complete(server, stop=["a", "b", "c"]))[1] == "limit_exceeded"
    two = [{"role": "user", "content": "Hi"}] * 2
    assert refusal(server.post_chat(messages=two))[1] == "limit_exceeded"
    assert server.reload({})["needs_restart"] == []


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("", "is empty"),
        ("max-messages: 1\n", "no key left"),
        ("api-key:", "the key is empty"),
        ("api-key: *web-secret\n", "line 1 is not valid YAML"),
        ("api-key: 'web-secret\n", "is not valid YAML"),
        (f"api-key: web-secret\nmax-messages: 1\n  {OPERATOR}\n", "'1 <hidden>' is not a"),
        (WEB | {"max-messages": "many"}, "max-messages"),
        (WEB | {"max-mesages": 1}, "Did you mean '--max-messages'"),
        (WEB | {"help": True}, "would end the server"),
        (WEB | {"ssl-certfile": "/no/such.pem"}, "--ssl-"),
        (WEB | {"also": ["/no/such/model"]}, "/no/such/model"),
    ],
)
def test_config_with_a_mistake_changes_nothing_and_says_why(server, config, reason):
    reply = server.try_reload(config)
    assert refusal(reply)[:2] == (400, "reload_failed")
    assert reason in reply.json()["error"]["message"]
    assert reason in server.reload_lines[-1]["error"]
    assert "-secret" not in reply.text + server.log
    assert (server.status_for(OPERATOR), server.status_for("web-secret")) == (200, 401)
    assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == ["first"]
    assert server.metric(HEALTHY) == 0
    assert server.reload({})["changed"] == []
    assert server.metric(HEALTHY) == 1


def test_config_that_is_a_pipe_is_refused_and_not_waited_for(server):
    server.config.unlink()
    os.mkfifo(server.config)
    assert "not a regular file" in server.http.post("/admin/reload").text


def test_only_a_plain_key_may_reload_and_only_from_the_file(server):
    server.reload(WEB)
    server.write({})
    assert server.http.post("/admin/reload", headers=bearer("web-secret")).status_code == 403
    assert server.http.post("/admin/reload", headers=bearer("other")).status_code == 401
    assert "takes no fields" in server.http.post("/admin/reload", json={"port": 1}).text
    assert server.status_for("web-secret") == 200
    assert server.http.post("/admin/reload", json={}).json()["keys"]["removed"] == ["web"]


def test_callers_at_once_each_get_a_report_and_one_who_leaves_stops_nothing(server):
    server.write(WEB)
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda _: server.http.post("/admin/reload"), range(8)))
    assert {reply.status_code for reply in replies} == {200}
    assert ["web"] in [reply.json()["keys"]["added"] for reply in replies]
    server.write({})
    with server.connect() as connection:
        connection.sendall(
            b"POST /admin/reload HTTP/1.1\r\nx-api-key: %b\r\n\r\n" % OPERATOR.encode()
        )
    wait_until(lambda: server.status_for("web-secret") == 401, "the reload has run")


def test_stored_data_follows_a_key_to_its_name_and_waits_for_its_return(server):
    def store(secret):
        body = {"input": "Hi", "max_output_tokens": 1}
        reply = server.http.post("/v1/responses", json=body, headers=bearer(secret))
        return f"/v1/responses/{reply.json()['id']}"

    server.reload({"api-key": [OPERATOR, "plain-secret"]})
    path = store("plain-secret")
    server.write({"named-api-key": {"team": "plain-secret"}})
    assert server.http.post("/admin/reload", headers=bearer("plain-secret")).is_success
    assert server.http.get(path, headers=bearer("plain-secret")).status_code == 200
    server.reload(WEB)
    assert server.http.get(path, headers=bearer("web-secret")).status_code == 404
    server.reload({"named-api-key": {"team": "next-secret"}})
    assert server.http.get(path, headers=bearer("next-secret")).status_code == 200


def test_new_key_gets_an_equal_share_of_the_store_and_no_more(server):
    def upload(secret, size):
        form = {"data": {"purpose": "batch"}, "files": {"file": ("f.jsonl", b"x" * size)}}
        return server.http.post("/v1/files", headers=bearer(secret), **form).is_success

    assert upload(OPERATOR, 3_500_000)
    server.reload(WEB)
    assert [upload("web-secret", size) for size in (3_000_000, 1_500_000)] == [False, True]


def test_limit_of_a_key_changes_at_once(server):
    def web(cap):
        return WEB | {"key-limits": {"web": {"max-concurrent-sequences": cap}}}

    server.reload(web(2))
    with server.streaming("web-secret"):
        assert complete(server, "web-secret").status_code == 200
        assert server.reload(web(1))["keys"]["changed"] == ["web"]
        assert complete(server, "web-secret").status_code == 429


@pytest.mark.slow
def test_answer_that_ends_after_its_key_got_a_name_is_stored_under_the_name(server):
    server.reload({"api-key": [OPERATOR, "late-secret"]})
    body = {"input": "Hi", "max_output_tokens": 1500, "ignore_eos": True, "stream": True}
    key = bearer("late-secret")
    with server.http.stream("POST", "/v1/responses", json=body, headers=key) as reply:
        events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
        path = f"/v1/responses/{next(events)['response']['id']}"
        server.reload({"named-api-key": {"late": "late-secret"}})
        assert list(events)[-1]["type"] == "response.incomplete"
    wait_until(lambda: server.http.get(path, headers=key).is_success, "the name has the response")


@pytest.mark.slow
def test_hang_up_to_every_process_spares_the_helpers(server):
    schema = {"structured_outputs": {"choice": ["yes", "no"]}, "max_tokens": 4}
    assert complete(server, **schema).is_success  # This starts the grammar worker.
    helpers = [each for each in server.descendants() if "worker" in " ".join(each.cmdline())][:1]
    helpers += [each for each in server.descendants() if "reaper" in " ".join(each.cmdline())]
    assert len(helpers) == 2
    for helper in helpers:
        helper.send_signal(signal.SIGHUP)
    with server.streaming(tokens=300) as lines:
        assert server.hang_up(WEB, os.killpg)["keys"] == {"added": ["web"]}
        assert finished(lines)[1] == 300
    assert all(helper.status() != psutil.STATUS_ZOMBIE for helper in helpers)


@pytest.mark.slow
def test_models_are_added_replaced_and_removed_under_open_streams(server, tmp_path):
    old, new = (str(models.write_tiny(tmp_path / f"{n}", intermediate_size=n)) for n in (32, 48))

    def second(path):
        return {"also": [{"model": path, "served-model-name": "second"}]}

    def answer():
        return complete(server, model="second", temperature=0, max_tokens=8, ignore_eos=True)

    with server.streaming(tokens=1000) as lines:
        assert server.reload(second(old))["models"] == NO_MODELS | {"added": ["second"]}
        assert finished(lines)[1] == 1000
    with server.streaming(tokens=2000, model="second") as lines:
        whole = finished(lines)
    with server.streaming(tokens=2000, model="second") as lines:
        assert server.hang_up(second(new))["models"] == {"replaced": ["second"]}
        assert not whole[0].startswith(answer().json()["choices"][0]["text"])
        assert finished(lines) == whole
    with server.streaming(tokens=1000, model="second") as lines:
        assert server.reload({})["models"] == NO_MODELS | {"removed": ["second"]}
        assert refusal(answer())[:2] == (404, "model_not_found")
        assert finished(lines)[1] == 1000


@pytest.mark.slow
def test_llamacpp_keeps_keys_apart_that_came_after_its_start(tiny_gguf, tmp_path):
    flags = "--llama-server", find_tool("llama-server"), "--threads", 1, "--max-num-seqs", 1
    with ReloadingServer(tiny_gguf, tmp_path, {}, *flags, engine="auto") as server:
        assert [cached(server, OPERATOR) > 0 for _ in range(2)] == [False, True]
        report = server.reload(WEB)
        assert report["models"] == NO_MODELS
        assert "reuses no prompts" in report["warnings"][0]
        assert cached(server, "web-secret") == 0
        # The slot is now the tenant's, and the first prompt goes to llama-server's RAM cache.
        assert complete(server, "web-secret", prompt=list(range(400, 600))).is_success
        assert cached(server, "web-secret") == 0


@pytest.mark.slow
def test_failed_model_holds_up_no_key_and_an_engine_that_starts_later_survives_a_hang_up(
    server, tiny_gguf
):
    entry = {"model": str(tiny_gguf), "served-model-name": "gguf", "threads": 1}
    added = {"also": [entry | {"llama-server": str(find_tool("llama-server"))}]}
    server.reload(added | WEB)
    [engine] = [each for each in server.descendants() if each.name() == "llama-server"]
    engine.send_signal(signal.SIGHUP)
    assert complete(server, model="gguf").is_success
    engine.kill()
    wait_until(lambda: "degraded" in server.http.get("/health").text, "the model has failed")
    report = server.reload(added)
    assert (report["keys"]["removed"], report["models"]) == (["web"], NO_MODELS)
    assert server.reload(added)["models"]["replaced"] == ["gguf"]
    assert complete(server, model="gguf").is_success


@pytest.mark.slow
def test_hang_up_during_the_start_is_held_and_the_last_model_cannot_be_dropped(
    tiny_checkpoint, tmp_path
):
    config, log, port = tmp_path / "serve.yaml", tmp_path / "log", free_port()
    config.write_text(f"model: {tiny_checkpoint}\n")
    command = [*PLAIN, "serve", *ENGINE_FLAGS["transformers"], "--config", config, f"--port={port}"]
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment(), stdout=output, stderr=output)
    try:
        children = psutil.Process(process.pid).children
        wait_until(lambda: process.poll() is not None or children(), "the config is read", 120)
        assert process.poll() is None, log.read_text()
        config.write_text(f"model: {tiny_checkpoint}\nmax-messages: 1\n")
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: '"changed":["--max-messages"]' in log.read_text(), "it reloads", 300)
        config.write_text("max-messages: 1\n")
        assert "names no model" in httpx.post(f"http://127.0.0.1:{port}/admin/reload").text
        process.terminate()
        assert process.wait(60) == 0
    finally:
        process.kill()


@pytest.mark.slow
def test_open_server_beyond_loopback_reloads_only_by_signal_and_needs_no_config(tiny_checkpoint):
    # The server takes this spelling for a public name, though the socket stays on loopback.
    with Server(tiny_checkpoint, "--host", "127.1") as server:
        url = f"http://127.0.0.1:{server.url.rpartition(':')[2]}"
        assert refusal(httpx.post(f"{url}/admin/reload"))[:2] == (403, "permission_denied")
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "started without --config" in server.log, "the signal is logged")
        assert httpx.get(f"{url}/ready").is_success


@pytest.mark.slow
def test_every_front_end_gets_new_keys_and_a_model_change_needs_a_restart(
    tiny_checkpoint, tmp_path
):
    settings = {"api-server-count": 2, "max-model-len": 512}
    with ReloadingServer(tiny_checkpoint, tmp_path, settings, engine="vllm") as server:
        port = httpx.URL(server.url).port

        def statuses(secret):
            """Return what each front end answers, found by the process that holds a connection."""
            found = {}

            def ask():
                with httpx.Client(base_url=server.url, headers=bearer(secret)) as client:
                    reply = client.get("/v1/models")
                    ours = reply.extensions["network_stream"].get_extra_info("client_addr")
                    for each in server.descendants():
                        if any(
                            c.raddr == ours and c.laddr.port == port for c in each.net_connections()
                        ):
                            found[each.pid] = reply.status_code
                return len(found) == 2

            wait_until(ask, "both front ends have answered", 120)
            return list(found.values())

        assert statuses("web-secret") == [401, 401]
        with server.streaming(tokens=400) as lines:
            assert server.reload(WEB)["keys"]["added"] == ["web"]
            assert statuses("web-secret") == [200, 200]
            assert server.hang_up({})["keys"] == {"removed": ["web"]}
            assert statuses("web-secret") == [401, 401]
            line = server.hang_up(WEB | {"max-model-len": 256, "seed": 3}, os.killpg)
            assert line["needs_restart"] == ["--max-model-len", "--seed"]
            assert statuses("web-secret") == [200, 200]
            assert finished(lines)[1] == 400
        assert refusal(server.try_reload({"max-mesages": 1}))[1] == "reload_failed"
        assert (server.metric(HEALTHY), statuses("web-secret")) == (0, [200, 200])
        assert len(server.reload_lines) == 4
        assert complete(server, prompt=[100] * 300).is_success
