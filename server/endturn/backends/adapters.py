"""LoRA adapters that are loaded and unloaded while the server runs."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from pathlib import Path

from endturn.backends.base import Backend
from endturn.core.errors import NotFoundError, RequestError, shorten
from endturn.engines.base import LoadsAdapters

log = logging.getLogger(__name__)


class AdapterFolder:
    """Loads a model's adapters from the operator's --runtime-lora-dir, and from nowhere else."""

    def __init__(self, backend: Backend, folder: Path, limit: int) -> None:
        self._backend = backend
        self._folder = folder
        self._limit = limit
        self.loaded: dict[str, str] = {}
        """The path of each adapter that counts toward the limit. --lora-modules' do not."""

    @property
    def _engine(self) -> LoadsAdapters:
        assert isinstance(self._backend.engine, LoadsAdapters)
        return self._backend.engine

    async def load(self, name: str, path: str) -> None:
        """Load an adapter. One of the same name is replaced once the new one has loaded."""
        if len(self.loaded.keys() | {name}) > self._limit:
            reason = f"the limit is {self._limit} adapters (--max-runtime-loras). Unload one."
            raise RequestError("lora_name", reason, code="limit_exceeded")
        await self._engine.load_adapter(name, await asyncio.to_thread(self._locate, path))
        self.loaded[name] = path
        self._backend.adapters = tuple(dict.fromkeys((*self._backend.adapters, name)))

    def unload(self, name: str) -> None:
        self.loaded.pop(name, None)
        self._backend.adapters = tuple(each for each in self._backend.adapters if each != name)
        self._engine.unload_adapter(name)

    async def restore(self, names: Collection[str], paths: Mapping[str, str]) -> None:
        """Give a new engine the adapters that the model's last one had, reading `paths` again."""
        for name in self._backend.adapters:
            if name not in names or name in paths:
                self.unload(name)
        for name, path in paths.items():
            try:
                await self.load(name, path)
            except RequestError as error:
                log.error("The adapter '%s' no longer loads, and is gone: %s", name, error.reason)

    def follow(self, backend: Backend) -> None:
        """Use the model's present backend, and let go of the last. The adapters are remembered."""
        self._backend = backend

    def _locate(self, path: str) -> Path:
        """Return the adapter's folder. Every miss gets one error, to reveal nothing of the disk."""
        try:
            root = self._folder.resolve()
            found = (root / path).resolve()
            if found.is_relative_to(root) and (found / "adapter_config.json").is_file():
                return found
        # The path is too long, has a loop of links, or has a NUL.
        except (OSError, RuntimeError, ValueError):
            pass
        reason = f"'{shorten(path)}' is not an adapter's folder inside --runtime-lora-dir."
        raise NotFoundError("lora_path", reason, code="adapter_not_found")
