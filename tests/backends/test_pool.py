"""A load that hangs holds up nobody for longer than `--load-timeout`."""

import asyncio
from types import SimpleNamespace

import pytest

from endturn.backends.models import Models, ServedModel
from endturn.backends.unloaded import UnloadedBackend
from endturn.core.errors import SetupError, UnavailableError
from endturn.http.settings import ServerSettings
from endturn.http.state import ServerState


def on_demand(name, start):
    backend = UnloadedBackend("transformers")
    backend.task = "generate"
    model = ServedModel(backend, [name])
    model.idle_timeout, model.open = 60, start
    return model


def test_load_that_hangs_is_given_up_and_the_next_model_gets_its_turn():
    async def start():
        return ServedModel(SimpleNamespace(task="generate"), ["good"])

    async def scenario():
        stuck, good = on_demand("stuck", asyncio.Event().wait), on_demand("good", start)
        settings = ServerSettings(store=False, max_loaded_models=1, load_timeout=0.01)
        pool = ServerState(Models(stuck, good), settings).pool
        with pool.hold(stuck) as first, pool.hold(good) as second:
            with pytest.raises(UnavailableError, match=r"0\.01 s \(--load-timeout\)"):
                await first
            await second
        return pool.status(stuck), pool.status(good)

    assert asyncio.run(asyncio.wait_for(scenario(), 30)) == ("failed", "ok")


def test_reload_whose_checks_hang_is_refused_and_changes_nothing():
    async def scenario():
        models = Models(on_demand("kept", None))
        settings = ServerSettings(store=False, load_timeout=0.01)
        state = ServerState(models, settings, lambda *_: asyncio.Event().wait())
        with pytest.raises(SetupError, match="--load-timeout"):
            await state.pool.change([], None)
        assert state.models is models

    asyncio.run(asyncio.wait_for(scenario(), 30))
