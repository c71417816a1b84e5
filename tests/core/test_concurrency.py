import asyncio
import threading

from endturn.core.concurrency import cancel_all, in_thread
from endturn.grammar.schema.narrowing import enforceable


def test_a_schema_is_not_read_for_a_caller_who_has_left():
    began, left, read = threading.Event(), threading.Event(), []

    def work():
        read.append(enforceable({"type": "null"}, "field"))
        began.set()
        left.wait()
        read.append(enforceable({"type": "boolean"}, "field"))

    async def leave():
        task = asyncio.create_task(in_thread(work))
        await asyncio.to_thread(began.wait)
        await cancel_all([task])
        left.set()

    asyncio.run(leave())  # asyncio.run waits for the thread.
    assert read == [({"type": "null"}, [])]
