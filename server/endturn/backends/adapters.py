"""LoRA adapters that are loaded and unloaded while the server runs."""

import asyncio
from pathlib import Path

from endturn.backends.base import Backend
from endturn.core.errors import NotFoundError, RequestError, shorten
from endturn.engines.base import LoadsAdapters


class AdapterFolder:
    """Loads a model's adapters from the operator's --runtime-lora-dir, and from nowhere else."""

    def __init__(self, backend: Backend, folder: Path, limit: int) -> None:
        assert isinstance(backend.engine, LoadsAdapters)
        self._backend = backend
        self._engine = backend.engine
        self._folder = folder
        self._limit = limit
        self._loaded: set[str] = set()
        """The adapters that count toward the limit. Those from --lora-modules do not."""

    async def load(self, name: str, path: str) -> None:
        """Load an adapter. One of the same name is replaced once the new one has loaded."""
        if len(self._loaded | {name}) > self._limit:
            reason = f"the limit is {self._limit} adapters (--max-runtime-loras). Unload one."
            raise RequestError("lora_name", reason, code="limit_exceeded")
        await self._engine.load_adapter(name, await asyncio.to_thread(self._locate, path))
        self._loaded.add(name)
        self._backend.adapters = tuple(dict.fromkeys((*self._backend.adapters, name)))

    def unload(self, name: str) -> None:
        self._loaded.discard(name)
        self._backend.adapters = tuple(each for each in self._backend.adapters if each != name)
        self._engine.unload_adapter(name)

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
