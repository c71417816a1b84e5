"""The order in which a batch's lines run, and the prompt tokens that it saves."""

import asyncio
import io
import itertools
import json
import random
import resource

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endturn.batches.order import BLOCK_BYTES
from endturn.batches.requests import Requests
from endturn.batches.results import Outcome
from endturn.engines.history import shared_length
from endturn.http.routes.table import IN_BATCHES
from tests.batches.calls import reach, results, submit
from tests.batches.jobs import open_job
from tests.batches.lines import CHAT, as_file, parsed
from tests.batches.upstream import running_upstream
from tests.support.server import Server, endturn

TEXT, RESPONSES, MESSAGES = "/v1/completions", "/v1/responses", "/v1/messages"
RULES = "Answer from the document alone. " * 600
TOOLS = [{"type": "function", "function": {"name": f"f{i}", "description": RULES}} for i in (1, 2)]


def say(role, content):
    return {"role": role, "content": content}


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


def image(name):
    return {"type": "image_url", "image_url": {"url": f"https://example.com/{name[:10]}.png"}}


# Each makes a line's route and body from a document and a question.
SHAPES = {
    "system message": lambda d, q: (CHAT, {"messages": [say("system", d), say("user", q)]}),
    "user message": lambda d, q: (CHAT, {"messages": [say("user", d + q)]}),
    "parts": lambda d, q: (CHAT, {"messages": [say("user", parts(d, q))]}),
    "after rules": lambda d, q: (CHAT, {"messages": [say("system", RULES), say("user", d + q)]}),
    "after tools": lambda d, q: (CHAT, {"messages": [say("user", d + q)], "tools": TOOLS}),
    "before tools": lambda d, q: (CHAT, {"messages": [say("system", d)], "tools": [{"name": q}]}),
    "documents": lambda d, q: (CHAT, {"messages": [say("user", q)], "documents": [{"text": d}]}),
    "image": lambda d, q: (CHAT, {"messages": [say("user", [image(d), *parts(q)])]}),
    "prompt": lambda d, q: (TEXT, {"prompt": d + q}),
    "token ids": lambda d, q: (TEXT, {"prompt": [*(d + q).encode()]}),
    "lists of ids": lambda d, q: (TEXT, {"prompt": [[*(d + q).encode()]]}),
    "input": lambda d, q: (RESPONSES, {"input": d + q}),
    "items": lambda d, q: (RESPONSES, {"input": [say("user", parts(d, q, kind="input_text"))]}),
    "instructions": lambda d, q: (RESPONSES, {"input": q, "instructions": d}),
    "stored": lambda d, q: (RESPONSES, {"input": q, "previous_response_id": d[:10]}),
    "system": lambda d, q: (MESSAGES, {"messages": [say("user", q)], "system": parts(d)}),
    "embedding": lambda d, q: ("/v1/embeddings", {"input": [d + q]}),
    "rerank": lambda d, q: ("/v1/rerank", {"documents": [q], "query": d}),
}


def lines_of(requests):
    return [{"custom_id": i, "url": url, "body": body} for i, (url, body) in enumerate(requests)]


def questions(shapes, documents=6, each=4, size=60):
    """Return shuffled lines, and the document that each asks about."""
    pairs = [*itertools.product(range(documents), range(each))]
    random.Random(0).shuffle(pairs)
    made = (
        SHAPES[shapes[q % len(shapes)]](f"Text {d} is long. " * size, f"{q}?") for d, q in pairs
    )
    return lines_of(made), [d for d, _ in pairs]


def planned(lines):
    requests = Requests(io.BytesIO(as_file(lines)), IN_BATCHES, 2**24)
    return [*requests.lines(requests.survey(), lambda _: True)]


def order_of(lines):
    return [line.number - 1 for line in planned(lines)]


def runs(values):
    return len([*itertools.groupby(values)])


def with_keys_shuffled(value, rng):
    if isinstance(value, dict):
        keys = rng.sample([*value], len(value))
        return {key: with_keys_shuffled(value[key], rng) for key in keys}
    return [with_keys_shuffled(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    "shapes",
    [
        *([name] for name in SHAPES),
        ["system message", "instructions", "system"],
        ["parts", "items"],
    ],
    ids=" and ".join,
)
def test_lines_about_one_document_run_together(shapes):
    lines, documents = questions(shapes)
    for i, line in enumerate(lines):
        line["body"] |= {"max_tokens": i + 1, "metadata": {"note": f"{i}" * 500}}
    order = order_of(with_keys_shuffled(lines, random.Random(0)))
    assert runs(documents[i] for i in order) == 6 < runs(documents)


# A prompt is a word, each of whose letters stands for one block.
WORDS = st.lists(st.text("abc", max_size=6), min_size=1, max_size=40)


def spelt(word, **fields):
    return TEXT, {"prompt": "".join(letter * BLOCK_BYTES for letter in word), **fields}


@given(WORDS)
def test_cache_of_one_prompt_computes_each_prefix_once(words):
    lines = planned(lines_of(map(spelt, words)))
    assert sorted(line.custom_id for line in lines) == [*range(len(words))]
    ran = [words[line.custom_id] for line in lines]
    reused = [shared_length(*map(list, pair)) for pair in itertools.pairwise(["", *ran])]
    prefixes = {word[: i + 1] for word in words for i in range(len(word))}
    assert sum(map(len, words)) - sum(reused) == len(prefixes)
    assert [(line.blocks, line.shared) for line in lines] == [
        *zip(map(len, ran), reused, strict=True)
    ]


@given(WORDS, st.permutations("abc"), st.booleans())
def test_file_that_is_grouped_already_keeps_its_order(words, alphabet, is_reversed):
    words.sort(key=lambda word: [*map(alphabet.index, word)], reverse=is_reversed)
    assert order_of(lines_of(map(spelt, words))) == [*range(len(words))]


@given(st.permutations("abcdefgh"), st.sampled_from(["", "rules"]))
def test_file_that_shares_nothing_or_only_its_start_keeps_its_order(letters, start):
    assert order_of(lines_of(spelt(f"{start}{each}zz") for each in letters)) == [*range(8)]


@given(WORDS, st.randoms())
def test_each_model_keeps_its_turns_and_has_its_own_order(words, rng):
    models = [rng.choice("xyz") for _ in words]
    lines = lines_of(spelt(word, model=name) for word, name in zip(words, models, strict=True))
    order = order_of(lines)
    assert [models[i] for i in order] == models
    for name in set(models):
        alone = planned([line for line in lines if line["body"]["model"] == name])
        assert [i for i in order if models[i] == name] == [line.custom_id for line in alone]


def test_lines_with_different_salts_share_nothing():
    lines = planned(lines_of(spelt("ab", cache_salt=salt) for salt in "xyxy"))
    assert [(line.custom_id, line.shared) for line in lines] == [(0, 0), (2, 2), (1, 0), (3, 2)]


def test_conversation_that_forks_more_often_than_python_can_recurse_is_ordered():
    words = ["a" * i for i in range(1100, 0, -1)]
    assert order_of(lines_of(map(spelt, words))) == [*range(1100)]


FIELDS = st.sampled_from(
    ["messages", "input", "prompt", "system", "tools", "type", "role", "model", "cache_salt"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from(["image", "system"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(st.dictionaries(FIELDS, VALUES, max_size=4), min_size=1, max_size=4))
def test_body_of_any_shape_reaches_its_route_unchanged(bodies):
    lines = planned(lines_of((CHAT, body) for body in bodies))
    assert [line.body for line in sorted(lines, key=lambda line: line.number)] == bodies


def test_batch_runs_in_its_files_order_if_there_is_no_room_to_sort(caplog, monkeypatch):
    monkeypatch.setattr("endturn.batches.order.BLOCK_BYTES", 4)  # Keys then outgrow memory soon.
    lines, _ = questions(["prompt"], documents=20, each=8, size=1500)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        patch.setattr("logging.raiseExceptions", False)  # The log may go to a file too.
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            order = order_of(lines)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (order, "sorting it failed" in caplog.text) == ([*range(160)], True)


def run(lines, send, concurrency, output=None):
    async def main():
        requests = Requests(io.BytesIO(as_file(lines)), IN_BATCHES, 2**24)
        async with open_job(requests, output or io.BytesIO()) as job:
            await asyncio.wait_for(job.run(send, concurrency), 60)
            return parsed(b"".join(job.results.in_order()))

    return asyncio.run(main())


@given(WORDS, st.randoms())
def test_run_resumes_from_any_results_and_ends_in_the_files_order(words, rng):
    lines, sent = lines_of(map(spelt, words)), []

    async def send(line):
        sent.append(line.custom_id)
        return Outcome(200, line.body)

    whole = run(lines, send, 3)
    assert [result["response"]["body"] for result in whole] == [line["body"] for line in lines]
    done, order = rng.sample(whole, rng.randint(0, len(whole))), sent.copy()
    sent.clear()
    kept = as_file(json.dumps(result, separators=(",", ":")) for result in done)
    assert run(lines, send, 3, io.BytesIO(kept)) == whole
    assert sent == [i for i in order if whole[i] not in done]


class Engine:
    """Counts the documents that a server computes, if it caches each at `start`, `end` or never."""

    def __init__(self, caches_at):
        self.caches_at, self.cache = caches_at, set()
        self.computed = self.running = self.most_running = 0
        self.started = []

    async def send(self, line):
        document = line.body["prompt"][:10]
        is_cached = document in self.cache
        self.started.append(line.custom_id)
        self.computed += not is_cached
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        if self.caches_at == "start":
            self.cache.add(document)
        await asyncio.sleep(0.005)
        if self.caches_at == "end":
            self.cache.add(document)
        self.running -= 1
        usage = {"prompt_tokens": 500, "prompt_tokens_details": {"cached_tokens": 490 * is_cached}}
        return Outcome(200, {"usage": usage})


class TestLinesThatStartTogether:
    LINES, _ = questions(["prompt"], documents=100, each=8, size=120)

    def run_on(self, caches_at):
        engine = Engine(caches_at)
        assert len(run(self.LINES, engine.send, 16)) == len(engine.started) == 800
        assert engine.most_running <= 16
        return engine

    def test_they_wait_for_the_first_if_only_its_end_fills_the_cache(self):
        assert self.run_on("end").computed < 150

    def test_none_waits_if_the_engine_shares_what_it_is_computing(self):
        engine = self.run_on("start")
        assert (engine.computed, engine.started) == (100, order_of(self.LINES))

    def test_waiting_is_given_up_if_it_gains_nothing(self):
        assert self.run_on("never").started[400:] == order_of(self.LINES)[400:]

    def test_first_line_that_fails_holds_nothing_back(self):
        engine, firsts = Engine("end"), set(order_of(self.LINES)[400::8])

        async def send(line):
            if line.custom_id in firsts:
                await asyncio.sleep(0.005)
                return Outcome(400, {"error": {"code": "invalid_value", "message": "No."}})
            return await engine.send(line)

        assert (len(run(self.LINES, send, 16)), len(engine.started)) == (800, 750)


@pytest.mark.slow
def test_command_and_api_ask_by_document_and_answer_in_the_files_order(tmp_path):
    lines, _ = questions(["user message"])
    (source := tmp_path / "in").write_bytes(as_file(lines))
    with running_upstream() as upstream:
        flags = *upstream.flags, "--max-concurrent-requests", 1
        by_command = parsed(endturn("batch", "small", *flags, "-i", source, "-o", "-").stdout)
        with Server("small", *flags, engine="remote") as server:
            batch = reach(server.client, submit(server.client, lines), "completed")
            by_api = results(server.client, batch.output_file_id)
    assert (len(upstream.asked), runs(text[:10] for text in upstream.asked)) == (48, 12)
    for output in by_command, by_api:
        assert [result["custom_id"] for result in output] == [*range(24)]
