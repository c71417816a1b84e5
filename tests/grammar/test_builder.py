import asyncio
import subprocess
import sys
import time

import psutil
import pytest
import uvloop
import xgrammar
from transformers import AutoTokenizer
from xgrammar.testing import _is_grammar_accept_string as accepts

from endturn.core.errors import RequestError
from endturn.grammar.builder import GrammarBuilder
from endturn.grammar.constraint import Constraint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AMBIGUOUS = 'word+ "."\nword ::= [a-zA-Z]+ " "?'
SLOW = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(5000)}}


@pytest.fixture(scope="module")
def served():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    builder = GrammarBuilder(tokenizer, len(tokenizer), deadline_s=600)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(builder.build(Constraint("regex", "warm", "field")))
        yield runner.run, builder
        runner.run(builder.aclose())


def build(served, kind, value):
    run, builder = served
    return xgrammar.Grammar.from_ebnf(run(builder.build(Constraint(kind, value, "field"))).guarded)


def tag(**format):
    return {"type": "structural_tag", "format": format}


LEGACY_TAG = {
    "structures": [{"begin": "<f>", "schema": {"minimum": 3}, "end": "</f>"}],
    "triggers": ["<f"],
}


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("json", {"type": "object"}, '{\n    "a": [1]\n}', "{" + " " * 40 + "}"),
        ("json", {"type": "string", "maxLength": 3}, '"aé"', '"a\tb"'),
        ("json", {"type": "string", "minLength": 2}, r'"ab\"\n"', '"a"'),
        ("regex", r"^\d{2}$|^[a-c]+$", "42", "4"),
        ("choice", ['a"\\', "🦉\n", ""], "🦉\n", "a"),
        ("grammar", '# Two answers\nroot ::= "yes" | "no"', "no", "maybe"),
        ("grammar", f"root ::= {AMBIGUOUS}", "one two.", "one  two."),
        ("choice", [f"n{i * 7}" for i in range(3000)], "n7", "n8"),
        ("grammar", 'start: "a" NUMBER\nNUMBER: /[0-9]+/', "a12", "a"),
        ("structural_tag", LEGACY_TAG, "so <f>4</f>", "so <f>2</f>"),
        ("structural_tag", tag(type="grammar", grammar='start: "a"+'), "aa", "b"),
    ],
)
def test_each_kind_becomes_a_grammar(served, kind, value, good, bad):
    grammar = build(served, kind, value)
    assert accepts(grammar, good)
    assert not accepts(grammar, bad)


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json", {"$ref": "#"}, "never ends|Circular"),
        ("json", {"type": "string", "pattern": "(["}, "Unclosed"),
        ("grammar", "root ::= root", "never ends"),
        ("grammar", 'root ::= "a" | "b" loop\nloop ::= "c" loop', "never ends"),
        ("grammar", "root ::= missing", "missing"),
        ("grammar", f'root ::= "(" root ")" | {AMBIGUOUS}', "--max-grammar-ms-per-token"),
        ("regex", "a\0b", "NUL"),
        ("regex", r"a\x00", "NUL"),
        ("regex", "(?=a)b", "lookaround"),
        ("regex", "a^b", "middle"),
        ("regex", r"\Aa", "escape"),
        ("regex", r"[^\s\S]", "no text"),
        ("choice", [], "at least one"),
        ("structural_tag", tag(type="const_string", value="a\0b"), "NUL"),
        ("structural_tag", {}, "lacks 'format'"),
        ("structural_tag", tag(type="nonsense"), "nonsense"),
        ("structural_tag", tag(type="regex", pattern="(?!a)b"), "lookaround"),
        ("structural_tag", tag(type="json_schema", json_schema={"not": {}}), "not supported"),
    ],
)
def test_a_bad_constraint_is_refused_in_plain_words(served, kind, value, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        build(served, kind, value)
    assert (refusal.value.param, refusal.value.status) == ("field", 400)
    assert ".cc:" not in refusal.value.reason


def test_a_slow_schema_is_refused_at_the_deadline_and_delays_no_other(served, monkeypatch):
    run, builder = served
    monkeypatch.setattr(builder._worker, "_deadline_s", 3)

    async def race():
        leaving, *staying = [
            asyncio.create_task(builder.build(Constraint("json", SLOW, "slow"))) for _ in range(9)
        ]
        await asyncio.sleep(0.1)
        leaving.cancel()
        await builder.build(Constraint("regex", "quick", "quick"))
        assert not any(task.done() for task in staying)
        return await asyncio.gather(*staying, return_exceptions=True)

    assert all("took over" in str(error) for error in run(race()))


def worker_of(builder):
    return psutil.Process(builder._worker._starting.result()[0].pid)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def slow_build_under_way(builder, worker):
    await until(lambda: not worker.children())
    task = asyncio.create_task(builder.build(Constraint("json", SLOW, "slow")))
    await until(lambda: any(child.cpu_times().user > 0.1 for child in worker.children()))
    return task


def test_work_ends_when_its_last_caller_leaves(served):
    run, builder = served
    worker = worker_of(builder)

    async def leave():
        task = await slow_build_under_way(builder, worker)
        task.cancel()
        await until(lambda: not worker.children())

    run(leave())


def test_a_crash_fails_only_its_own_request(served):
    run, builder = served
    worker = worker_of(builder)

    async def crash():
        task = await slow_build_under_way(builder, worker)
        worker.children()[0].kill()
        await task

    with pytest.raises(RequestError, match="crashed"):
        run(crash())
    assert accepts(build(served, "regex", "after"), "after")


def test_a_repeated_constraint_is_not_compiled_again(served):
    run, builder = served
    first, second = (run(builder.build(Constraint("regex", "again", p))) for p in "ab")
    assert first.guarded is second.guarded


def test_each_scope_has_a_text_of_its_own_for_one_grammar(served):
    """Engines keep what they have compiled, and what it has cost, under that text."""
    run, builder = served
    built = [run(builder.build(Constraint("regex", "ours", "field", s))) for s in ("", "a", "b")]
    assert len({each.guarded for each in built}) == len({each.plain for each in built}) == 3
    assert all(accepts(xgrammar.Grammar.from_ebnf(each.plain), "ours") for each in built)


@pytest.mark.slow
@pytest.mark.parametrize("harm", [psutil.Process.suspend, psutil.Process.kill])
def test_a_frozen_or_dead_worker_is_replaced_and_no_request_fails(served, harm, monkeypatch):
    monkeypatch.setattr(served[1]._worker, "_deadline_s", 3)
    worker = worker_of(served[1])
    harm(worker)
    assert accepts(build(served, "regex", harm.__name__), harm.__name__)
    assert not worker.is_running()


SERVER = """
import asyncio, sys, types
from tokenizers import Tokenizer, models
from endturn.grammar.constraint import Constraint
from endturn.grammar.builder import GrammarBuilder

async def main():
    backend = Tokenizer(models.BPE({"</s>": 0, "a": 1}, []))
    tokenizer = types.SimpleNamespace(backend_tokenizer=backend, eos_token_id=0)
    builder = GrammarBuilder(tokenizer, 2, deadline_s=60)
    await builder.build(Constraint("regex", "a", "field"))
    print({"torch", "xgrammar"} & sys.modules.keys(), flush=True)
    slow = {"properties": {f"p{i}": {"type": "string"} for i in range(20000)}}
    await builder.build(Constraint("json", slow, "field"))

asyncio.run(main())
"""


def test_no_worker_outlives_a_killed_server():
    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=subprocess.PIPE) as server:
        heavy_imports = server.stdout.readline()
        time.sleep(0.5)
        workers = psutil.Process(server.pid).children(recursive=True)
        server.kill()
    assert (heavy_imports, len(workers)) == (b"set()\n", 2)
    _, left = psutil.wait_procs(workers, timeout=2)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in left)
