"""Two replicas behind real nginx, with the committed config."""

import grp
import json
import pwd
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event

import httpx
import openai
import pytest

from endturn.http.settings import Limits
from tests.deploy.files import DOCKER
from tests.deploy.programs import listening, rewrite
from tests.support.models import CAT, force
from tests.support.server import Server, events, free_port, wait_until
from tests.support.tools import find_tool

pytestmark = pytest.mark.slow

TOKENS = 32
CLIENTS = 6
BODY = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": TOKENS, **force(CAT)}
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


@contextmanager
def nginx(program, folder, replicas):
    port = free_port()
    addresses = {"listen 8080": f"listen 127.0.0.1:{port}"}
    for number, replica in enumerate(replicas, 1):
        addresses[f"replica-{number}:8000"] = replica.url.removeprefix("http://")
    config = folder / "nginx.conf"
    config.write_text(rewrite(DOCKER / "nginx.conf", addresses))
    (folder / "var/tmp/nginx").mkdir(parents=True)  # conda-forge's build expects it.
    # Started by root, it would look for a group called nobody, which Debian lacks.
    group = grp.getgrgid(pwd.getpwnam("nobody").pw_gid).gr_name
    directives = f"daemon off; pid nginx.pid; user nobody {group};"
    with listening(port, program, "-p", folder, "-c", config, "-e", "stderr", "-g", directives):
        yield f"http://127.0.0.1:{port}"


def ask_until(done, url, stream):
    """There are no retries here, so any that happen are nginx's."""
    with httpx.Client(base_url=url, timeout=180) as http:
        while not done.is_set():
            reply = http.post("/v1/chat/completions", json=BODY | {"stream": stream})
            assert reply.status_code == 200, reply.text
            if stream:
                *chunks, last = events(reply)
                assert last == "[DONE]"
                parts = [json.loads(chunk)["choices"][0]["delta"] for chunk in chunks]
            else:
                parts = [reply.json()["choices"][0]["message"]]
            assert "".join(part.get("content") or "" for part in parts).split() == ["cat"] * TOKENS


def test_rolling_restart_under_load_loses_no_request(tiny_checkpoint, tmp_path):
    program, done = find_tool("nginx"), Event()

    with ExitStack() as stack:

        def start(port):
            return stack.enter_context(Server(tiny_checkpoint, "--port", port, env=ONE_THREAD))

        def wait_until_busy(replica):
            def is_busy():
                for client in clients:
                    if client.done():
                        client.result()
                finished = replica.metric("endturn_finish_reasons_total", default=0)
                return finished >= CLIENTS and replica.metric("endturn_requests_running")

            wait_until(is_busy, "the replica has its share of the load", timeout=120)

        replicas = [start(0), start(0)]
        with nginx(program, tmp_path, replicas) as url, ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(ask_until, done, url, i % 2 == 0) for i in range(CLIENTS)]
            try:
                for old in replicas:
                    wait_until_busy(old)
                    old.process.terminate()
                    assert old.process.wait(timeout=60) == 0
                    wait_until_busy(start(httpx.URL(old.url).port))
            finally:
                done.set()
            for client in clients:
                client.result()

        # The clients never saw these.
        assert any('"error":"shutting_down"' in old.log for old in replicas)


def test_what_is_stored_is_always_found_or_its_replica_is_said_to_be_down(
    tiny_checkpoint, transformers_server, tmp_path
):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": BODY}
    small = json.dumps(line).encode()
    large = small + b" " * (Limits().max_body_bytes + 1)

    with (
        Server(tiny_checkpoint, "--state-dir", tmp_path / "state") as first,
        nginx(find_tool("nginx"), tmp_path, [first, transformers_server]) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
    ):
        asked = {"model": first.model, "input": "Hi", "max_output_tokens": 16}
        response = client.responses.create(**asked)
        file = client.files.create(file=small, purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint=line["url"], completion_window="24h"
        )
        # Idle replicas would be asked in turn, so an odd number of calls reaches both with each.
        for _ in range(2):
            assert client.responses.retrieve(response.id).id == response.id
            response = client.responses.create(**asked, previous_response_id=response.id)
            assert client.files.content(file.id).content == small
            assert client.batches.retrieve(batch.id).input_file_id == file.id
            assert [each.id for each in client.batches.list().data] == [batch.id]
        assert client.files.create(file=large, purpose="batch").bytes == len(large)

        first.process.terminate()
        first.process.wait(timeout=60)
        assert httpx.get(f"{url}/v1/responses/{response.id}").status_code == 502
        assert httpx.post(f"{url}/v1/chat/completions", json=BODY, timeout=180).status_code == 200
