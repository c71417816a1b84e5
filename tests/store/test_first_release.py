"""A real server on a store that the first release wrote."""

import hashlib
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from endturn.store.database import FILE_NAME
from tests.batches.calls import ids_in, reach
from tests.batches.upstream import running_upstream
from tests.dialects.responses.asking import faults
from tests.support.server import Server


def restore(folder):
    """Unpacks the store as if it were written just now, and gives its responses' ids by age."""
    shutil.copytree(Path(__file__).with_name("format-2"), folder)
    with closing(sqlite3.connect(folder / FILE_NAME)) as db:
        db.executescript((folder / "dump.sql").read_text())
        ids = [name for [name] in db.execute("SELECT id FROM responses ORDER BY stored_at")]
        db.executescript("""
            UPDATE responses SET stored_at = strftime('%s');
            UPDATE files SET expires_at = strftime('%s') + 3600;
            UPDATE batches SET json = json_set(json, '$.expires_at', strftime('%s') + 3600);
        """)
    return ids


def test_store_opens_whole_and_then_follows_the_keys_name(tmp_path):
    _, second, plain = restore(folder := tmp_path / "state")
    with running_upstream() as upstream:
        flags = "small", *upstream.flags, "--state-dir", folder, "--named-api-key"
        with Server(*flags, "web=old", engine="remote", key="plain") as server:
            web = server.client.with_options(api_key="old")
            [batch] = web.batches.list()
            batch = reach(web, batch, "completed")
            assert upstream.asked == ["c"]
            assert server.client.responses.retrieve(plain).output_text == "Plain."
            assert faults(server.http.get(f"/v1/responses/{plain}").json()) == []
            assert server.client.conversations.create().object == "conversation"
            assert server.http.get(f"/v1/responses/{second}").status_code == 404

        with Server(*flags, "web=new", engine="remote", key="old") as server:
            web = server.client.with_options(api_key="new")
            assert ids_in(web, batch.output_file_id) == ["a", "b", "c"]
            third = web.responses.create(input="Third.", previous_response_id=second)
            items = web.responses.input_items.list(third.id, order="asc")
            texts = [item.content[0].text for item in items]
            assert texts == ["First.", "First.", "Second.", "First.", "Third."]

            # The old secret is now a plain key. It shares no item with the name.
            assert server.http.get(f"/v1/responses/{second}").status_code == 404
            server.client.responses.create(input="First.")

    with closing(sqlite3.connect(folder / FILE_NAME)) as db:
        counts = dict(db.execute("SELECT owner, count(*) FROM items GROUP BY owner"))
    assert (counts[b"name:web"], counts[hashlib.sha256(b"old").digest()]) == (6, 2)
