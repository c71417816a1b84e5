"""Two replicas on real vLLM, which share a real PostgreSQL, behind the committed router."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import httpx
import openai
import psutil
import pytest

from benchmarks import conversation
from tests.deploy.router import nginx, vllm_router
from tests.support.models import CAT, force, with_tools_template, write_tiny
from tests.support.postgres import postgres  # noqa: F401
from tests.support.server import FAST_VLLM, Server, wait_until

pytestmark = pytest.mark.slow

KEY = "key-for-the-replicas"
TARGET = 1.2
STEPS, STEP_CHARACTERS, CONTEXT = 12, 2800, 16_384
CHAINED = "previous_response_id"
AGENTS = [*conversation.BODIES, CHAINED] * 2
IN_TURN = {"hash $conversation consistent;": "", "lookup=$previous_response": "lookup=$arg_none"}


@pytest.fixture(scope="module")
def replicas(postgres, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("replicas")
    model = with_tools_template(write_tiny(folder, max_position_embeddings=CONTEXT))
    env = {"OMP_NUM_THREADS": "1", "ENDTURN_STORE": postgres.new_url()}
    start = partial(Server, engine="vllm", command=FAST_VLLM, env=env, key=KEY)
    with ExitStack() as stack:
        # They start at once, as in a deployment, so both find the database empty.
        with ThreadPoolExecutor() as pool:
            starts = [
                pool.submit(lambda: stack.enter_context(start(model, "--max-num-seqs", 8)))
                for _ in range(2)
            ]
        yield [each.result() for each in starts]


@pytest.fixture(scope="module")
def client(replicas):
    with (
        nginx([each.url for each in replicas]) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client,
    ):
        yield client


def run_agent(url, team, number):
    """Hold one conversation, which sends no session id, and return each turn's prompt tokens."""
    rng, kind, counts, reply = random.Random(number), AGENTS[number], [], {}
    steps = [conversation.step(f"agent{number}", i, STEP_CHARACTERS) for i in range(STEPS)]
    task = f"Find bug {number}."
    for length in range(STEPS + 1):
        time.sleep(rng.uniform(0, 0.2))
        if kind == CHAINED:
            said = steps[length - 1].result if length else task
            turn = {"input": said, "store": True, CHAINED: reply.get("id"), **force(CAT)}
            route, body = "responses", conversation.responses([]) | turn
        else:
            route, body = kind, conversation.BODIES[kind](steps[:length])
        # The team's name opens the prompt, so that nothing is cached from another measurement.
        text = json.dumps(body).replace(conversation.SYSTEM, f"{team}. {conversation.SYSTEM}")
        headers = {"Authorization": f"Bearer {KEY}"}
        body = json.loads(text.replace(conversation.TASK, task))
        answer = httpx.post(f"{url}/v1/{route}", json=body, headers=headers, timeout=300)
        assert answer.status_code == 200, answer.text
        reply = answer.json()
        parts = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
        counts.append(sum(reply["usage"].get(part) or 0 for part in parts))
    return counts


def measure(url, team, replicas):
    """Return the prompt tokens computed for each new one, and the busier replica's share."""

    def computed():
        return [each.metric("endturn_prompt_tokens_computed_total", default=0) for each in replicas]

    before = computed()
    with ThreadPoolExecutor(len(AGENTS)) as pool:
        agents = list(pool.map(partial(run_agent, url, team), range(len(AGENTS))))
    work = [now - then for now, then in zip(computed(), before, strict=True)]
    opening = min(turns[0] for turns in agents)  # All have the same one, so it is new only once.
    new = opening + sum(turns[-1] - opening for turns in agents)
    return sum(work) / new, max(work) / sum(work)


def test_router_keeps_prompt_tokens_computed_within_the_target(replicas, capsys):
    urls, ratios = [each.url for each in replicas], {}
    routers = {
        "nginx.conf": partial(nginx, urls),
        "Round robin": partial(nginx, urls, IN_TURN),
        # It drops the caller's key on Responses and Messages, so it needs one of its own.
        "vllm-router": partial(vllm_router, urls, "--api-key", KEY),
    }
    for name, router in routers.items():
        with router() as url:
            ratios[name], share = measure(url, name, replicas)
        with capsys.disabled():
            figures = f"{ratios[name]:.2f} prompt tokens computed for each new one"
            print(f"\n{name}: {figures}, {share:.0%} of them on one replica")
        assert name != "nginx.conf" or share < 0.95
    assert 1 <= ratios["nginx.conf"] <= TARGET < ratios["Round robin"]


def test_any_replica_continues_any_response(replicas, client):
    asked = {"model": replicas[0].model, "max_output_tokens": 16, "extra_body": force(CAT)}
    previous = openai.omit
    for number, each in enumerate([client, *(replica.client for replica in replicas * 2)]):
        previous = each.responses.create(
            **asked, input=f"{number}", previous_response_id=previous
        ).id
    items = client.responses.input_items.list(previous, order="asc")
    assert [item.content[0].text for item in items if item.role == "user"] == list("01234")


def test_only_requests_that_need_the_database_fail_while_it_is_away(replicas, client, postgres):  # noqa: F811
    postgres.stop()
    try:
        with pytest.raises(openai.InternalServerError) as routed:
            client.batches.list()
        direct = replicas[0].http.get("/v1/batches")
        assert direct.headers["X-Endturn-Error-Code"] == routed.value.code == "store_unavailable"
        assert routed.value.type == direct.json()["error"]["type"]
        assert routed.value.response.headers["Retry-After"] == direct.headers["Retry-After"]
        assert client.completions.create(model=replicas[0].model, prompt="Hi", max_tokens=1).choices
    finally:
        postgres.start()
    for replica in replicas:
        wait_until(lambda replica=replica: replica.http.get("/v1/batches").is_success, "it is back")


def test_batch_and_conversation_outlive_the_replica_that_is_killed(replicas, client):
    """This ends a replica, so it is the last test."""
    model, names, tokens = replicas[0].model, [f"line-{number}" for number in range(300)], 32
    asked = {"model": model, "max_output_tokens": 16, "extra_body": force(CAT)}
    responses = {each: each.client.responses.create(**asked, input="Hi") for each in replicas}

    def line(name):
        messages = [{"role": "user", "content": name}]
        body = {"model": model, "messages": messages, "max_tokens": tokens, **force(CAT)}
        return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}

    def answered(replica):
        return replica.metric("endturn_finish_reasons_total", default=0)

    def read():
        time.sleep(0.1)
        return client.batches.retrieve(batch.id)

    before = {each: answered(each) for each in replicas}
    content = "\n".join(json.dumps(line(name)) for name in names).encode()
    file = client.files.create(file=content, purpose="batch")
    batch = client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    wait_until(lambda: read().request_counts.completed, "some lines are stored", timeout=120)
    [runner] = [each for each in replicas if answered(each) > before[each]]
    [survivor] = set(replicas) - {runner}
    for process in [psutil.Process(runner.process.pid), *runner.descendants()]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    runner.process.wait()
    stored = read().request_counts.completed
    assert 0 < stored < len(names)

    for _ in range(2):  # The router would deal one of these to the dead replica.
        old = responses[runner]
        new = client.responses.create(**asked, input="Go on.", previous_response_id=old.id)
        assert new.usage.input_tokens > old.usage.total_tokens

    wait_until(lambda: read().status == "completed", "the batch is taken over", timeout=180)
    done = read()
    results = [json.loads(each) for each in client.files.content(done.output_file_id).iter_lines()]
    assert ([result["custom_id"] for result in results], done.error_file_id) == (names, None)
    for result in results:
        [choice] = result["response"]["body"]["choices"]
        assert choice["message"]["content"].split() == ["cat"] * tokens
    # The survivor ran the two responses, and no line that was stored already.
    assert answered(survivor) - before[survivor] == 2 + len(names) - stored
