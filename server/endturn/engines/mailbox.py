"""The `DeltaStream` that every local engine returns."""

import asyncio

from endturn.engines.base import Delta, Listener


class Mailbox:
    """Passes deltas from an engine, which calls `put`, to one reader.

    The reader either pulls with `next`, or calls `listen`, which avoids waking a task per token.
    """

    def __init__(self) -> None:
        self._pending: Delta | Exception | None = None
        self._ready = asyncio.Event()
        self.put: Listener = self._keep

    def listen(self, listener: Listener) -> None:
        """Push all outputs to `listener`. It must not raise: its caller serves every sequence."""
        self.put = listener
        if (pending := self._pending) is not None:
            self._pending = None
            listener(pending)

    async def next(self) -> Delta:
        while (output := self._pending) is None:
            await self._ready.wait()
        self._pending = None
        self._ready.clear()
        if isinstance(output, Exception):
            raise output
        return output

    async def aclose(self) -> None:
        self.put = lambda _: None  # A listener would keep its whole request in memory.

    def _keep(self, output: Delta | Exception) -> None:
        pending = self._pending
        if pending is None or isinstance(output, Exception):
            self._pending = output
        elif isinstance(pending, Delta):  # The reader is behind, so it gets one larger delta.
            pending.token_ids = [*pending.token_ids, *output.token_ids]
            pending.finish, pending.transfer_params = output.finish, output.transfer_params
            if pending.scores and output.scores:
                pending.scores += output.scores
        self._ready.set()
