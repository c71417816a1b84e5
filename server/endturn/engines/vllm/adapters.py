"""LoRA adapters. Each is loaded before a request may use it, since a bad one would kill vLLM."""

import asyncio
import itertools
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from endturn.core.errors import NotFoundError, RequestError, SetupError, first_line


@dataclass(slots=True)
class Adapter:
    request: LoRARequest
    copy: tempfile.TemporaryDirectory[str] | None = None
    holders: int = 1
    """One for each running sequence, plus one while the adapter has a name."""


class Adapters:
    """The loaded adapters by name. One leaves vLLM only after its last sequence has ended."""

    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        self.by_name: dict[str, Adapter] = {}
        self._numbers = itertools.count(1)
        self._removals: set[asyncio.Task[None]] = set()

    async def load_at_start(self, paths: Mapping[str, Path]) -> None:
        for name, path in paths.items():
            try:
                self.by_name[name] = Adapter(await self._add(name, path))
            except Exception as error:  # vLLM passes on a worker's failure as a plain Exception.
                raise SetupError(
                    f"--lora-modules: '{name}' did not load: {first_line(error)}"
                ) from None

    async def load(self, name: str, folder: Path) -> None:
        """Load or replace an adapter, from a private copy of its files.

        vLLM rereads an evicted adapter during a step, and dies if the files are gone. The new path
        also keeps a replaced adapter's prefix cache from being used.
        """
        copy = tempfile.TemporaryDirectory(prefix="endturn-adapter-")
        try:
            await asyncio.to_thread(_copy_adapter, folder, copy.name)
            adapter = Adapter(await self._add(name, Path(copy.name)), copy)
        except Exception as error:
            copy.cleanup()
            why = first_line(error).replace(copy.name, folder.name)
            raise RequestError("lora_path", f"the adapter did not load: {why}") from None
        self.unload(name)
        self.by_name[name] = adapter

    def unload(self, name: str) -> None:
        if adapter := self.by_name.pop(name, None):
            self.release(adapter)

    def hold(self, name: str) -> Adapter:
        if not (adapter := self.by_name.get(name)):
            raise NotFoundError("model", f"'{name}' has been unloaded.", code="model_not_found")
        adapter.holders += 1
        return adapter

    def release(self, adapter: Adapter) -> None:
        adapter.holders -= 1
        if not adapter.holders:
            self._removals.add(removal := asyncio.create_task(self._remove(adapter)))
            removal.add_done_callback(self._removals.discard)

    def close(self) -> None:
        for adapter in self.by_name.values():
            if adapter.copy:
                adapter.copy.cleanup()

    async def _add(self, name: str, path: Path) -> LoRARequest:
        request = LoRARequest(lora_name=name, lora_int_id=next(self._numbers), lora_path=str(path))
        await self._llm.add_lora(request)
        return request

    async def _remove(self, adapter: Adapter) -> None:
        with suppress(Exception):  # The watchdog reports a dead engine.
            await self._llm.remove_lora(adapter.request.lora_int_id)
        if adapter.copy:
            await asyncio.to_thread(adapter.copy.cleanup)


def _copy_adapter(folder: Path, to: str) -> None:
    for path in folder.glob("adapter_*"):
        if path.is_file():
            shutil.copyfile(path, Path(to) / path.name)
