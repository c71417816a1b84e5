"""Gathered text goes out by itself, with no later token to push it."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

from endturn.http.transport.stream_buffer import FlushTimer, StreamBuffer


def test_gathered_events_leave_when_the_delay_is_up():
    async def main():
        flush_timer, writes = FlushTimer(max_delay_ms=500), asyncio.Queue()
        transport = SimpleNamespace(write=writes.put_nowait)
        with ExitStack() as stack:
            buffer, *_ = [
                stack.enter_context(StreamBuffer(flush_timer, transport)) for _ in range(16)
            ]
            for events in b"a", b"b", b"c":
                buffer.put(events, at_once=events == b"a")
            return [await asyncio.wait_for(writes.get(), 30) for _ in range(2)]

    assert asyncio.run(main()) == [b"1\r\na\r\n", b"2\r\nbc\r\n"]
