"""Starting llama-server, keeping it private, and losing it."""

import asyncio
import json
from contextlib import aclosing
from dataclasses import replace

import httpx
import openai
import psutil
import pytest

from endturn.core.errors import SetupError, UnavailableError
from endturn.core.params import GenerationParams
from endturn.engines.base import EngineRequest
from endturn.launch.backend import open_backend
from endturn.launch.engines import choose_engine
from endturn.launch.options import ModelOptions
from tests.support import models
from tests.support.gguf import serve_gguf
from tests.support.tools import find_tool

ENDLESS = {"max_tokens": 8000, **models.force(models.CAT)}
# How much of this prompt the slot has cached shows how far an abandoned answer got.
HALFWAY = [models.DOG, *[models.CAT] * 4000]


def llama_server_of(pid=None):
    [child] = [p for p in psutil.Process(pid).children() if p.name() == "llama-server"]
    return child


def options(model, **given):
    return ModelOptions(str(model), **{"llama_server": find_tool("llama-server")} | given)


def with_engine(path, use):
    """Run `use` on an engine with one slot."""

    async def main():
        chosen = options(path, max_num_seqs=1, max_model_len=8192, engine_flags=["--threads=1"])
        async with aclosing(await open_backend(chosen)) as backend, asyncio.timeout(60):
            return await use(backend.engine)

    return asyncio.run(main())


def cats(count, prompt=(models.DOG,)):
    params = GenerationParams(temperature=0)
    return EngineRequest(list(prompt), params, count, frozenset(), bias={models.CAT: 100})


async def finish(stream):
    deltas = [await stream.next()]
    while not deltas[-1].finish:
        deltas.append(await stream.next())
    return [token for delta in deltas for token in delta.token_ids], deltas[-1].finish


def test_llama_server_is_private(llamacpp_server):
    child = llama_server_of(llamacpp_server.process.pid)
    [address] = [c.laddr for c in child.net_connections() if c.status == psutil.CONN_LISTEN]
    assert address.ip == "127.0.0.1"
    assert child.environ()["LLAMA_API_KEY"] not in " ".join(child.cmdline())
    with httpx.Client(base_url=f"http://127.0.0.1:{address.port}", trust_env=False) as http:
        assert http.post("/completion", json={"prompt": [1]}).status_code == 401
        assert http.get("/").status_code != 200


def test_closing_a_stream_frees_the_slot_before_its_work_is_done(tiny_gguf):
    async def use(engine):
        async with aclosing(await engine.start(cats(8000))) as abandoned:
            await abandoned.next()
            waiting = await engine.start(cats(1, HALFWAY))
        return await waiting.next()

    assert 0 < with_engine(tiny_gguf, use).cached_tokens < len(HALFWAY) - 1


def test_answer_can_fill_the_context(tiny_gguf):
    async def use(engine):
        prompt = [models.DOG] * (engine.capabilities.context_length - 3)
        return await finish(await engine.start(cats(3, prompt)))

    assert with_engine(tiny_gguf, use) == ([models.CAT] * 3, "length")


def test_seed_repeats_an_answer_of_many_requests_but_not_each_draw(tiny_gguf):
    # A presence penalty takes a request for each token, and here each is the toss of a coin.
    params = GenerationParams(presence_penalty=0.01, temperature=2)
    tosses = replace(cats(24), params=params, bias={models.CAT: 100, models.DOG: 100})

    async def use(engine):
        streams = [await engine.start(replace(tosses, seed=seed)) for seed in (2**40, 2**40, 0)]
        return [(await finish(stream))[0] for stream in streams]

    first, again, other = with_engine(tiny_gguf, use)
    assert first == again != other
    assert 5 < first.count(models.CAT) < 19


def test_death_fails_running_and_waiting_streams(tiny_gguf):
    async def use(engine):
        running, waiting = await engine.start(cats(8000)), await engine.start(cats(1))
        await running.next()
        llama_server_of().kill()
        return await asyncio.gather(finish(running), finish(waiting), return_exceptions=True)

    assert [type(outcome) for outcome in with_engine(tiny_gguf, use)] == [UnavailableError] * 2


def test_server_outlives_a_disconnect_but_not_llama_server(tiny_gguf):
    with serve_gguf(tiny_gguf, "--max-num-seqs", 1) as server:
        child = llama_server_of(server.process.pid)
        with server.complete([models.DOG], stream=True, **ENDLESS) as abandoned:
            next(abandoned)
        probe = server.complete(HALFWAY, max_tokens=1)
        assert probe.usage.prompt_tokens_details.cached_tokens < len(HALFWAY) - 1

        stream = server.complete(stream=True, **ENDLESS)
        next(stream)
        child.kill()
        with pytest.raises(openai.APIError, match="llama-server has exited"):
            list(stream)
        assert server.process.wait(timeout=30) == 1


def test_closing_the_engine_ends_llama_server(tiny_gguf):
    async def use(engine):
        return llama_server_of()

    assert not with_engine(tiny_gguf, use).is_running()


def test_missing_program_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"^[^\n]*conda install[^\n]*--llama-server\.$"):
        choose_engine(ModelOptions("owner/model-GGUF:Q4_K_M"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dtype": "float32"}, "--dtype does not apply"),
        ({"kv_cache_memory_bytes": 2**30}, "--kv-cache-memory-bytes does not apply"),
        ({"lora_modules": [("a", "b")]}, "--lora-modules does not apply"),
        ({"llama_server": "/no/such"}, "--llama-server: '/no/such' is not a program"),
        ({"engine": "transformers"}, "needs --engine llamacpp"),
        ({"revision": "main"}, "--revision applies to Hub models"),
        ({"max_model_len": 9000}, "above this model's context of 8192"),
        ({"engine_flags": ["--top-k", "5"]}, "--top-k is not a flag"),
        ({"engine_flags": ["--treads=2"]}, "Did you mean '--threads'"),
        ({"engine_flags": ["-c", "512"]}, "Use --max-model-len"),
        ({"engine_flags": ["--flash-attn", "maybe"]}, "llama-server exited with status 1"),
    ],
    ids=lambda value: json.dumps(value) if isinstance(value, dict) else "",
)
def test_option_that_cannot_apply_is_refused_by_name(tiny_gguf, given, message):
    with pytest.raises(SetupError, match=message):
        asyncio.run(open_backend(options(tiny_gguf, **given)))


@pytest.mark.parametrize("flags", [["--load-mode=mlock"], ["-lm", "none"], ["--no-mmap"], ["-dio"]])
def test_each_builds_way_to_set_the_load_mode_reaches_it(tiny_gguf, tmp_path, flags):
    program = tmp_path / "llama-server"  # No single build takes all the flags.
    program.write_text('#!/bin/sh\necho "$@" > "$0.arguments"\n')
    program.chmod(0o755)
    with pytest.raises(SetupError, match="llama-server exited"):
        asyncio.run(open_backend(options(tiny_gguf, llama_server=program, engine_flags=flags)))
    expected = " ".join(flags).replace("=", " ")
    assert program.with_suffix(".arguments").read_text().endswith(f" {expected}\n")


def test_engine_needs_a_gguf_model():
    with pytest.raises(SetupError, match=r"needs a \.gguf file or repo:quant"):
        choose_engine(ModelOptions(models.SMOL, engine="llamacpp"))
