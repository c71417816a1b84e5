"""What the tests of `/v1/batches` do with an OpenAI client."""

import asyncio
from contextlib import closing

from endturn.core.store_url import StoreUrl
from endturn.store.database import Database
from endturn.store.results import ResultStore
from tests.batches.lines import CHAT, as_file, parsed
from tests.support.server import wait_until


def submit(client, lines, endpoint=CHAT, **fields):
    file = client.files.create(file=("in.jsonl", as_file(lines)), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields
    )


def when(client, batch, condition, what):
    def found():
        latest = client.batches.retrieve(batch.id)
        return condition(latest) and latest

    return wait_until(found, f"the batch {what}", 120)


def reach(client, batch, status):
    return when(client, batch, lambda latest: latest.status == status, f"is {status}")


def finish_lines(client, batch, count):
    return when(client, batch, lambda latest: latest.request_counts.completed >= count, "has run")


def results(client, file_id):
    return parsed(client.files.content(file_id).text)


def ids_in(client, file_id):
    return [result["custom_id"] for result in results(client, file_id)]


def stored_results(location, batch):
    """The successes that the store has for an unfinished batch, which no route shows."""

    async def read(results):
        return [raw async for some in results.in_order(batch.id, succeeded=True) for raw in some]

    location = StoreUrl.parse(location) if "://" in str(location) else str(location)
    with closing(Database(location)) as database:
        return parsed(b"".join(asyncio.run(read(ResultStore(database)))))
