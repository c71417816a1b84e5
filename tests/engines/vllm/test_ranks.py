"""Conversations on two real data-parallel ranks, behind two front ends."""

import itertools
import json
import random
import re
from collections import Counter
from contextlib import ExitStack

import httpx
import pytest

from tests.http.load import long_stream
from tests.support.models import CAT, force
from tests.support.reasoning import write_thinker
from tests.support.server import FAST_VLLM, Server, wait_until

pytestmark = pytest.mark.slow

# The CPU build caches whole blocks of this many tokens.
BLOCK = 128
RANK = "X-Data-Parallel-Rank"
NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    model = write_thinker(tmp_path_factory.mktemp("ranks"))
    flags, env = ("--data-parallel-size", 2), {"OMP_NUM_THREADS": "1"}
    with Server(model, *flags, engine="vllm", command=FAST_VLLM, env=env) as server:
        yield server


def text(words=100):
    """Return text that no other call returns, of about four tokens a word."""
    rng = random.Random(next(NUMBERS))
    return " ".join(str(rng.randrange(100, 1000)) for _ in range(words))


def send(server, route, body, headers=None):
    """Return the reply and its log line. Each has a new connection, to either front end."""
    name = f"turn-{next(NUMBERS)}"
    headers = {"X-Request-Id": name, **(headers or {})}
    body = {"model": server.model, "max_tokens": 2, **force(CAT), **body}
    if route == "responses":
        body["max_output_tokens"] = body.pop("max_tokens")
    reply = httpx.post(f"{server.url}/v1/{route}", json=body, headers=headers, timeout=180)
    assert reply.status_code == 200, reply.text
    line = wait_until(lambda: re.search(rf'{{"time.*"{name}".*}}', server.log), "it is logged")
    return reply.json(), json.loads(line[0])


def by_rank(server, name):
    return [server.metric(f"vllm:{name}_total", engine=str(rank)) for rank in (0, 1)]


def computed_by_vllm(server):
    return sum(by_rank(server, "prompt_tokens")) - sum(by_rank(server, "prompt_tokens_cached"))


class Conversation:
    def __init__(self, server, route, opening, headers=None, **fields):
        self._server, self._route, self._headers, self._fields = server, route, headers, fields
        self._said, self._reply, self.lines = [opening], {}, []

    def turn(self, headers=None):
        roles = itertools.cycle(("user", "assistant"))
        messages = [{"role": next(roles), "content": said} for said in self._said]
        body = {
            "completions": {"prompt": "\n".join(self._said)},
            "responses": {"input": messages[-1:], "previous_response_id": self._reply.get("id")},
        }.get(self._route, {"messages": messages})
        self._reply, line = send(
            self._server, self._route, body | self._fields, headers or self._headers
        )
        self._said += ["Go on.", text()]
        self.lines.append(line)
        return line["rank"]


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages", "completions"])
def test_conversations_spread_and_each_finds_its_history_cached(group, route):
    common = text()
    talks = [Conversation(group, route, f"{common} {text(20)}") for _ in range(8)]
    homes = {talk: talk.turn() for talk in talks}
    assert min(Counter(homes.values())[rank] for rank in (0, 1)) >= 3
    for seed in range(2):
        assert {talk: talk.turn() for talk in random.Random(seed).sample(talks, 8)} == homes
    for talk in talks:
        for earlier, later in itertools.pairwise(talk.lines):
            assert later["cached_tokens"] > earlier["prompt_tokens"] - BLOCK - 8


@pytest.mark.parametrize(
    ("route", "naming"),
    [
        ("chat/completions", lambda name: {"prompt_cache_key": name}),
        ("completions", lambda name: {"session_id": name}),
        ("chat/completions", lambda name: {"headers": {"X-Session-Id": name}}),
        ("chat/completions", lambda name: {"headers": {"x-session-affinity": name}}),
        ("responses", lambda name: {"headers": {"session-id": "parent", "thread-id": name}}),
        ("responses", lambda name: {"client_metadata": {"thread_id": name}}),
        ("messages", lambda name: {"headers": {"x-claude-code-session-id": name}}),
        ("messages", lambda name: {"metadata": {"user_id": name}}),
    ],
)
def test_an_id_tells_apart_callers_whose_openings_are_the_same(group, route, naming):
    opening = text()
    talks = [Conversation(group, route, opening, **naming(text(3))) for _ in range(8)]
    homes = {talk: talk.turn() for talk in talks}
    assert set(homes.values()) == {0, 1}
    # In this order, a balancer that only takes turns would move half of them.
    assert {talk: talk.turn() for talk in sorted(talks, key=homes.get)} == homes


@pytest.mark.parametrize("key", [7, ["a"], {"user_id": 1}, "x" * 100_000, "ключ"], ids=type)
def test_a_hint_of_any_shape_is_served(group, key):
    assert group.post_chat(prompt_cache_key=key, metadata=key).status_code == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"n": 4},
        {"n": 2, "use_beam_search": True, "max_tokens": 3, "logit_bias": {}},
        {"thinking_token_budget": 2, "max_tokens": 12, "logprobs": True, "n": 2},
    ],
)
def test_a_requests_sequences_share_a_rank_and_all_are_counted(group, fields):
    def read():
        ours = group.metric("endturn_prompt_tokens_computed_total")
        return ours, computed_by_vllm(group), *by_rank(group, "prompt_tokens")

    before = read()
    body = {"messages": [{"role": "user", "content": text()}], **fields}
    _, line = send(group, "chat/completions", body)
    ours, theirs, *sent = (now - then for now, then in zip(read(), before, strict=True))
    assert sent[line["rank"]] >= 2 * line["prompt_tokens"] and sent[1 - line["rank"]] == 0
    assert ours == theirs > line["prompt_tokens"]


def test_a_named_rank_wins_and_a_missing_one_is_refused(group):
    talk = Conversation(group, "chat/completions", text())
    other = 1 - talk.turn()
    assert talk.turn({RANK: str(other)}) == talk.turn() == other
    assert [group.post_chat({RANK: rank}).status_code for rank in ("2", "-1")] == [400, 400]


def test_an_overloaded_rank_gives_up_a_conversation_until_its_callers_leave(group):
    talk, idle = (Conversation(group, "chat/completions", text()) for _ in range(2))
    assert talk.turn({RANK: "0"}) == idle.turn({RANK: "0"}) == 0
    with ExitStack() as streams:
        url, body = f"{group.url}/v1/completions", long_stream(4000)
        for _ in range(8):
            streams.enter_context(httpx.stream("POST", url, json=body, headers={RANK: "0"}))
        assert talk.turn() == 1
    wait_until(lambda: group.metric("endturn_requests_running") == 0, "the callers have left")
    assert (talk.turn(), idle.turn()) == (1, 0)
