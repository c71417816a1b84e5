"""Two keys on one real server: their shares of the store, uploads, deletion and a full disk."""

import resource
import sqlite3
import sys
import time
from contextlib import closing, contextmanager, suppress

import httpx
import psutil
import pytest

from tests.batches.upstream import running_upstream
from tests.support.server import Server, refusal, wait_until

MIB = 2**20
ALICE, BOB = ({"Authorization": f"Bearer {key}"} for key in ("key-a", "key-b"))
FORM_HEAD = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def server(folder):
    flags = "--state-dir", folder, "--max-store-bytes", "16M", "--body-timeout", 1
    keys = "--named-api-key", "alice=key-a", "bob=key-b"
    with (
        running_upstream() as upstream,
        Server("small", *upstream.flags, *flags, *keys, engine="remote") as server,
    ):
        yield server


@pytest.fixture(autouse=True)
def no_files_left(server):
    yield
    for key in (ALICE, BOB):
        for file in server.http.get("/v1/files", headers=key).json()["data"]:
            server.http.delete(f"/v1/files/{file['id']}", headers=key)


def upload(server, key, content):
    return server.http.post("/v1/files", files={"file": content}, headers=key)


def respond(server, key, text, padding=0):
    body = {"input": text, "metadata": {"padding": "x" * padding}}
    return server.http.post("/v1/responses", json=body, headers=key)


def is_stored(server, key, reply):
    return server.http.get(f"/v1/responses/{reply.json()['id']}", headers=key).is_success


def test_busy_key_evicts_only_its_own_responses(server):
    quiet = respond(server, ALICE, "Hi", 3 * MIB)
    busy = [respond(server, BOB, "Hi", 5 * MIB) for _ in range(3)]
    too_large = respond(server, BOB, "Hi", 14 * MIB)
    assert too_large.json()["store"] is False
    assert "store" in too_large.headers["x-endturn-ignored"]
    assert is_stored(server, ALICE, quiet)
    assert [is_stored(server, BOB, reply) for reply in busy] == [False, True, True]


def test_key_may_fill_the_store_and_another_still_has_its_share(server):
    assert upload(server, BOB, b"b" * 16 * MIB).is_success
    assert refusal(upload(server, BOB, b"")) == (400, "limit_exceeded", "file")
    assert upload(server, ALICE, b"a" * 8 * MIB).is_success
    assert refusal(upload(server, ALICE, b"a")) == (400, "limit_exceeded", "file")
    [file] = server.http.get("/v1/files", headers=BOB).json()["data"]
    body = {"input_file_id": file["id"], "endpoint": "/v1/chat/completions"}
    reply = server.http.post("/v1/batches", json=body, headers=BOB)
    assert refusal(reply) == (400, "limit_exceeded", "input_file_id")


def test_deleted_response_and_file_leave_the_disk(server, folder):
    def holders():
        return [p for p in folder.rglob("*") if p.is_file() and b"PIN 4821" in p.read_bytes()]

    response, file = respond(server, ALICE, "PIN 4821"), upload(server, ALICE, b"PIN 4821")
    assert holders()
    server.http.delete(f"/v1/responses/{response.json()['id']}", headers=ALICE)
    server.http.delete(f"/v1/files/{file.json()['id']}", headers=ALICE)
    wait_until(lambda: not holders(), "the text is gone", 60)


def test_download_survives_a_delete(server):
    content = bytes(range(256)) * (MIB // 16)
    url = f"/v1/files/{upload(server, ALICE, content).json()['id']}"
    part = server.http.get(f"{url}/content", headers=ALICE | {"Range": "bytes=3-5"})
    assert (part.status_code, part.content) == (206, content[3:6])
    for asked, status, wanted in ("-2", 206, content[-2:]), ("0-1,5-6", 200, content):
        part = server.http.get(f"{url}/content", headers=ALICE | {"Range": f"bytes={asked}"})
        assert (part.status_code, part.content) == (status, wanted)
    beyond = server.http.get(f"{url}/content", headers=ALICE | {"Range": f"bytes={16 * MIB}-"})
    assert beyond.status_code == 416
    with server.http.stream("GET", f"{url}/content", headers=ALICE) as download:
        assert server.http.delete(url, headers=ALICE).is_success
        assert download.read() == content


def test_download_that_loses_the_race_with_a_delete_is_a_404(server, folder):
    file_id = upload(server, ALICE, b"a").json()["id"]
    with closing(sqlite3.connect(folder / "endturn.sqlite3")) as db, db:
        db.execute("DELETE FROM content_pieces WHERE file = ?", (file_id,))
    reply = server.http.get(f"/v1/files/{file_id}/content", headers=ALICE)
    assert refusal(reply) == (404, "not_found", "file_id")


def upload_slowly(server, piece, count):
    def form():
        yield FORM_HEAD
        for _ in range(count):
            time.sleep(0.05)
            yield piece
        yield b"\r\n--x--\r\n"

    headers = ALICE | {"Content-Type": "multipart/form-data; boundary=x"}
    return server.http.post("/v1/files", content=form(), headers=headers)


def test_steady_upload_may_take_longer_than_the_timeout(server):
    assert upload_slowly(server, b"\n" * 1000, 45).json()["bytes"] == 45_000


def test_trickling_upload_is_dropped(server):
    with pytest.raises(httpx.TransportError):
        upload_slowly(server, b"\n", 200)


@pytest.mark.parametrize("key", ["key-a", "wrong"])
def test_upload_that_stalls_or_was_refused_is_dropped(server, key):
    head = f"Authorization: Bearer {key}\r\nContent-Length: {MIB}\r\n"
    head += "Content-Type: multipart/form-data; boundary=x\r\n"
    with server.connect() as link, suppress(ConnectionError):
        link.sendall(f"POST /v1/files HTTP/1.1\r\n{head}\r\n".encode() + FORM_HEAD + b"a" * 50_000)
        if key == "wrong":
            for _ in range(400):
                time.sleep(0.05)
                link.sendall(b"a" * 1000)
            pytest.fail("A refused upload kept its connection.")
        assert link.recv(1) == b""


@contextmanager
def full_disk(server):
    """Stands in for a full disk: no file of the server's can be written past 256 kB."""
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    for process in processes:
        process.rlimit(resource.RLIMIT_FSIZE, (MIB // 4, before[1]))
    try:
        yield
    finally:
        for process in processes:
            process.rlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can limit another process")
def test_failed_write_is_one_clear_line(server):
    start = len(server.log)
    with full_disk(server):
        # The form parser keeps the first in memory, and writes the second to a temporary file.
        uploads = [upload(server, ALICE, b"a" * size) for size in (MIB // 2, 2 * MIB)]
        response = respond(server, ALICE, "Hi", MIB)
    for reply in uploads:
        assert refusal(reply)[:2] == (500, "store_error")
    assert "File too large" in uploads[1].text
    assert (response.json()["store"], response.json()["status"]) == (False, "completed")
    log = server.log[start:]
    assert (log.count("File too large"), "Traceback" in log) == (1, False)
    assert "The store failed" in log
    assert not server.http.get("/v1/files", headers=ALICE).json()["data"]
    assert upload(server, ALICE, b"a" * 2 * MIB).is_success
