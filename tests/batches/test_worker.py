"""The worker on a real store, while the models of its server change under it."""

import asyncio
import io
from contextlib import closing

from endturn.batches.results import Outcome
from endturn.batches.worker import Worker
from endturn.core.concurrency import cancel_all
from endturn.store.batches import ENDED, MODELS, BatchStore
from endturn.store.database import Database
from tests.batches.lines import CHAT, as_file, line, parsed
from tests.batches.test_models import server


class Host:
    """Answers with its model's fingerprint. A reload replaces the model as line 2 is sent."""

    is_stopping, concurrency, max_line_bytes = False, 1, 1000

    def __init__(self):
        self.models, self.sent = server(a="old"), []

    def has_key(self, owner):
        return True

    def offer(self, owner, endpoint):
        return self.models

    async def send(self, owner, line):
        self.sent.append(line.number)
        if self.sent == [1, 2]:
            self.models = server(a="new")
        return Outcome(200, {"by": self.models.models.resolve(line.model).model.fingerprint})


def test_model_that_replaces_the_batchs_own_answers_no_line(tmp_path):
    async def main(store, host):
        file = await store.files.add(b"", io.BytesIO(as_file(map(line, "abc"))), "in", None)
        fields = {"input_file_id": file["id"], "endpoint": CHAT, MODELS: host.models.fingerprints()}
        batch = await store.add(b"", fields)
        worker = asyncio.create_task(Worker(store, host).run())
        while len(host.sent) < 2 or await store.is_running(batch["id"]):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        host.models = server(a="new", kept="old")
        while (batch := await store.table.get(b"", batch["id"]))["status"] not in ENDED:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await cancel_all([worker])
        return [piece async for piece in store.files.contents.read(batch["output_file_id"])]

    with closing(Database(str(tmp_path))) as database:
        running = main(BatchStore(database, 2**20, 3600), host := Host())
        [output] = asyncio.run(asyncio.wait_for(running, 60))
    assert [result["response"]["body"]["by"] for result in parsed(output)] == ["old"] * 3
    assert host.sent == [1, 2, 2, 3]
