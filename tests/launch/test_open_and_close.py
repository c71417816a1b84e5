"""A model opens and closes in a process that goes on serving, and leaves nothing behind."""

import asyncio
import gc
import shutil
import tempfile
import threading
import weakref
from contextlib import aclosing

import psutil
import pytest
import torch

from endturn.core.errors import SetupError, UnavailableError
from endturn.core.heap import HEAP
from endturn.engines.transformers.default_dtype import DEFAULT_DTYPE
from endturn.launch.backend import open_model
from endturn.launch.options import ModelOptions
from tests.support import models
from tests.support.server import require_vllm
from tests.support.swaps import answer, run_module
from tests.support.tools import find_tool


def on_transformers(model, **given):
    return ModelOptions(str(model), engine="transformers", **given)


def weights_in_memory():
    return sum(type(each) is torch.nn.Parameter for each in gc.get_objects())


def engine_threads():
    return {t for t in threading.enumerate() if t.name.startswith(("model", "endturn-start"))}


@pytest.fixture
def leaves_nothing():
    gc.collect()
    weights, threads, children = weights_in_memory(), engine_threads(), psutil.Process().children()
    yield
    assert weights_in_memory() <= weights
    assert engine_threads() <= threads
    assert set(psutil.Process().children()) <= set(children)


@pytest.mark.parametrize("name", [models.MINILM, models.WHISPER])
def test_closing_frees_an_encoders_weights_while_its_backend_is_still_held(name):
    async def main():
        model = await open_model(on_transformers(name))
        weights = weakref.ref(next(model.backend.engine._model.parameters()))
        await model.backend.aclose()
        assert weights() is None

    asyncio.run(main())


@pytest.mark.slow
def test_closing_frees_a_model_that_the_collector_had_frozen(tiny_checkpoint):
    async def main():
        model = await open_model(on_transformers(tiny_checkpoint))
        assert await answer(model)
        weights = weakref.ref(next(model.backend.engine._scheduler.model.parameters()))
        tokenizer = weakref.ref(model.backend.checkpoint.tokenizer)
        HEAP.freeze()
        await model.backend.aclose()
        assert weights() is None
        with pytest.raises(UnavailableError, match="closed"):
            await answer(model)
        del model
        await asyncio.sleep(0)
        HEAP.catch_up()
        assert tokenizer() is None

    try:
        asyncio.run(main())
    finally:
        HEAP.unfreeze()


def test_error_of_a_failed_load_holds_no_weights(tiny_checkpoint, tmp_path, leaves_nothing):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    models.edit_json(folder / "config.json", num_hidden_layers=2)
    before = weights_in_memory()
    with pytest.raises(SetupError, match=r"layers\.1\..* is missing") as _held:
        asyncio.run(open_model(on_transformers(folder)))
    assert weights_in_memory() <= before


def test_checkpoint_code_that_exits_does_not_end_the_server(tiny_checkpoint, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    (folder / "exiting.py").write_text("raise SystemExit(3)\n")
    models.edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "exiting.Model"})
    with pytest.raises(SetupError, match=r"SystemExit\(3\)"):
        asyncio.run(open_model(on_transformers(folder, trust_remote_code=True)))


def test_cancelling_during_the_load_leaves_nothing(tiny_checkpoint, monkeypatch, leaves_nothing):
    monkeypatch.setattr("endturn.engines.lifetime._CANCEL_SECONDS", 120)  # For a busy machine.

    async def main():
        others = engine_threads()
        opening = asyncio.create_task(open_model(on_transformers(tiny_checkpoint)))
        while not any(thread.name == "model" for thread in engine_threads() - others):  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        opening.cancel()
        await asyncio.wait([opening])
        assert opening.cancelled()

    asyncio.run(main())


@pytest.mark.slow
def test_cancelling_ends_a_llama_server_that_is_loading(tiny_gguf, tmp_path, leaves_nothing):
    program = tmp_path / "llama-server"
    program.write_text('#!/bin/sh\ntouch "$0.started"\nexec sleep 600\n')
    program.chmod(0o755)

    async def main():
        opening = asyncio.create_task(
            open_model(ModelOptions(str(tiny_gguf), llama_server=program))
        )
        while not (program.with_suffix(".started").exists() or opening.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        opening.cancel()
        await asyncio.wait([opening])
        assert opening.cancelled()

    asyncio.run(main())


@pytest.mark.slow
def test_load_in_another_dtype_does_not_change_a_running_models_tensors(tiny_checkpoint):
    seen, loaded = set(), threading.Event()

    def step():
        while not loaded.wait(0.0001):
            with DEFAULT_DTYPE.kept():
                seen.add(torch.zeros(1).dtype)

    async def main():
        stepping = asyncio.create_task(asyncio.to_thread(step))
        try:
            model = await open_model(on_transformers(tiny_checkpoint, dtype="bfloat16"))
        finally:
            loaded.set()
        async with aclosing(model.backend):
            await stepping

    asyncio.run(main())
    assert seen == {torch.float32}


def assert_levels_off(rounds, *, spare_megabytes):
    half = len(rounds) // 2
    print("Longest stall in a load:", max(row["load_stall"] for row in rounds), "s")
    print("Megabytes after each round:", [row["megabytes"] for row in rounds])
    for name, spare in (
        ("processes", 0),
        ("threads", 0),
        ("files", 0),
        ("megabytes", spare_megabytes),
    ):
        assert min(row[name] for row in rounds[-3:]) <= max(r[name] for r in rounds[:half]) + spare
    assert all(row["answers_during_load"] for row in rounds)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "count"), [("transformers", 100), ("llamacpp", 10)])
def test_swaps_leave_no_process_thread_file_or_memory(tiny_checkpoint, request, engine, count):
    resident = swapped = {"model": tiny_checkpoint, "engine": "transformers"}
    if engine == "llamacpp":
        swapped = {
            "model": request.getfixturevalue("tiny_gguf"),
            "llama_server": find_tool("llama-server"),
            "engine_flags": ["--threads=1"],
        }
    rounds = run_module("tests.support.swaps", count, resident, swapped)
    assert_levels_off(rounds, spare_megabytes=40)  # One round's tokenizers alone take more.
    assert {row["processes"] for row in rounds} == {0}
    assert len({row["answer"] for row in rounds}) == 1


@pytest.fixture(scope="module")
def vllm_report(tiny_checkpoint):
    require_vllm()
    options = {"model": tiny_checkpoint, "engine": "vllm", "dtype": "float32", "max_model_len": 256}
    options["engine_flags"] = ["--enforce-eager"]
    # The scenario counts the sockets in the temporary folder, where other tests have theirs too.
    with tempfile.TemporaryDirectory() as folder:
        return run_module("tests.support.vllm_swaps", options, TMPDIR=folder)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["closed", "killed", "frozen", "cancelled"])
def test_vllm_engine_leaves_nothing_and_spares_its_neighbour(vllm_report, ending):
    after, first = vllm_report[ending], vllm_report["closed"]
    assert (after["survivors"], after["left"]) == ([], [])
    assert after["metrics"] == {"names": ["stays"], "duplicates": 0}
    assert after["has_same_environment"]
    assert after["megabytes"] <= first["megabytes"] + 60
    for name in ("processes", "threads", "files"):
        assert after[name] <= first[name], name


@pytest.mark.slow
def test_vllm_engine_starts_while_another_answers_and_keeps_its_series(vllm_report):
    for ending, names in ("closed", ["other", "stays"]), ("killed", ["stays"]):
        facts = vllm_report[ending]
        assert facts["answers_during_load"] > 1
        assert facts["answer"] == vllm_report["expected"]
        assert facts["open_metrics"] == {"names": names, "duplicates": 0}


@pytest.mark.slow
def test_vllm_engine_wakes_from_its_own_sleep_but_not_from_the_operators(vllm_report):
    sleep = vllm_report["sleep"]
    assert sleep["asleep"]
    assert "The model is asleep" in sleep["refusal"]
    assert sleep["answer"] == vllm_report["expected"]
    assert "The operator has paused" in sleep["after_operator"]
    assert vllm_report["killed"]["sleep"].startswith("SetupError: vLLM did not go to sleep")
