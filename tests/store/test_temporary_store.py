"""What stays of a temporary store that is kept for its batch results."""

import asyncio
from contextlib import closing

from endturn.cli.serve.temporary_store import keeping_results
from endturn.store.batches import BatchStore
from endturn.store.conversations import ConversationStore, NewItem
from endturn.store.database import FILE_NAME, Database
from endturn.store.responses import Events, Record, ResponseStore, StoredItem

SIZE, HOUR, SECRET = 2**20, 3600, b"a private prompt"


def test_kept_folder_has_no_text_of_responses_or_conversations(tmp_path):
    async def fill(database):
        files, responses = (
            BatchStore(database, SIZE, HOUR).files,
            ResponseStore(database, SIZE, HOUR),
        )
        output = files.describe("output.jsonl", "batch_output", None)
        await database.write(lambda db: files.put(db, b"", output, is_awaited=True))
        conversations = ConversationStore(database, files, HOUR)
        await conversations.create(b"", "c", SECRET, [NewItem("i", SECRET)])
        record = Record("r", SECRET, [StoredItem(None, SECRET)], [])
        await responses.begin(b"", record, has_events=True)
        await responses.finish(b"", record, Events(0, SECRET))

    with keeping_results(tmp_path):
        with closing(Database(str(tmp_path))) as database:
            asyncio.run(fill(database))
        assert SECRET in b"".join(path.read_bytes() for path in tmp_path.glob(f"{FILE_NAME}*"))
    assert (tmp_path / "keep").exists()
    assert not any(SECRET in path.read_bytes() for path in tmp_path.iterdir())
