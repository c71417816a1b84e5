"""`/v1/files` and `/v1/batches`, through the OpenAI SDK."""

import sqlite3
from contextlib import closing

import openai
import pytest

from tests.batches.calls import reach, results, stored_results, submit
from tests.batches.lines import CHAT, answer, line
from tests.support.openapi import violations
from tests.support.server import Server, refusal, wait_until
from tests.support.shared import needs_shared

ENDLESS = {"max_tokens": 8000, "n": 1}


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def batcher(tiny_checkpoint, state_dir):
    flags = "--named-api-key", "other=k2", "--max-num-seqs", 8, "--state-dir", state_dir
    limits = "--max-file-bytes", "20K", "--max-store-bytes", "200K"
    with Server(tiny_checkpoint, *flags, *limits, key="k1") as server:
        yield server


def test_batch_runs_and_its_files_hold_the_results(batcher):
    lines = [line("a"), line("bad", top_p=7), "}", line("far", url="/v1/completions"), line("b")]
    batch = reach(batcher.client, submit(batcher.client, lines, metadata={"job": "7"}), "completed")
    assert batch.request_counts.to_dict() == {"total": 5, "completed": 2, "failed": 3}
    assert (batch.metadata, batch.usage.output_tokens) == ({"job": "7"}, 4)
    answers = [(r["custom_id"], answer(r)) for r in results(batcher.client, batch.output_file_id)]
    assert answers == [("a", " cat cat"), ("b", " cat cat")]
    errors = [
        (r["custom_id"], r["error"]["code"]) for r in results(batcher.client, batch.error_file_id)
    ]
    assert errors == [("bad", "invalid_value"), (None, "invalid_json"), ("far", "invalid_url")]
    assert (
        reach(batcher.client, submit(batcher.client, [""]), "failed").errors.data[0].code
        == "empty_file"
    )


def test_file_that_holds_no_requests_fails_with_one_cause(batcher):
    batch = reach(batcher.client, submit(batcher.client, ["id,text", *["1,Hi"] * 500]), "failed")
    [cause] = batch.errors.data
    assert "CSV" in cause.message
    assert (batch.output_file_id, batch.error_file_id) == (None, None)


def test_files_are_listed_in_pages_and_deleted(batcher):
    files = batcher.client.files
    made = [files.create(file=(f"<{i}>.jsonl", b"x" * i), purpose="batch") for i in (1, 2, 3)]
    assert list(files.list(limit=2, purpose="batch"))[:3] == made[::-1]
    assert (made[1].filename, made[1].bytes) == ("<2>.jsonl", 2)
    assert files.delete(made[0].id).deleted
    with pytest.raises(openai.NotFoundError):
        files.content(made[0].id)


def test_another_key_reaches_nothing(batcher):
    batch, other = submit(batcher.client, [line("a")]), {"Authorization": "Bearer k2"}
    file = f"/v1/files/{batch.input_file_id}"
    for method, path in [
        *(("GET", path) for path in (file, f"{file}/content", f"/v1/batches/{batch.id}")),
        *(("DELETE", file), ("POST", f"/v1/batches/{batch.id}/cancel")),
    ]:
        assert batcher.http.request(method, path, headers=other).status_code == 404
    body = {"input_file_id": batch.input_file_id, "endpoint": CHAT}
    assert batcher.http.post("/v1/batches", json=body, headers=other).status_code == 404
    for path in "/v1/files", "/v1/batches":
        listed = {each["id"] for each in batcher.http.get(path, headers=other).json()["data"]}
        assert not listed & {batch.id, batch.input_file_id}
    reach(batcher.client, batch, "completed")


def test_caller_never_queues_behind_a_batch_which_can_be_cancelled(batcher):
    batch = submit(batcher.client, [line("quick"), *(line(f"{i}", **ENDLESS) for i in range(20))])
    wait_until(lambda: batcher.metric("endturn_requests_running") == 6, "it has its share")
    wait_until(lambda: batcher.client.batches.retrieve(batch.id).request_counts.completed, "one")
    assert batcher.post_chat().status_code == 200
    assert batcher.client.batches.cancel(batch.id).status == "cancelling"
    batch = reach(batcher.client, batch, "cancelled")
    assert [r["custom_id"] for r in results(batcher.client, batch.output_file_id)] == ["quick"]
    assert batcher.metric("endturn_requests_running") == 0


@pytest.mark.parametrize("width", [{"n": 3}, {"n": 64}, {"best_of": 64}], ids=str)
def test_caller_never_queues_behind_lines_of_many_sequences(batcher, width):
    batch = submit(batcher.client, [line(f"{i}", **ENDLESS | width) for i in range(20)])
    lines_that_fit = max(6 // max(width.values()), 1)
    wait_until(lambda: batcher.metric("endturn_requests_running") >= lines_that_fit, "it runs")
    assert batcher.post_chat().status_code == 200
    assert batcher.metric("endturn_requests_running") == lines_that_fit
    assert batcher.client.batches.cancel(batch.id).request_counts.completed == 0
    reach(batcher.client, batch, "cancelled")


def test_line_that_is_wider_than_the_engine_gets_a_callers_answer(batcher):
    prompts = [f"Number {i}" for i in range(20)]
    common = {"max_tokens": 3, "temperature": 0}
    bodies = [{"prompt": prompts}, {"prompt": prompts[:3], "use_beam_search": True, "n": 4}]
    url = "/v1/completions"
    lines = [{"custom_id": i, "url": url, "body": common | body} for i, body in enumerate(bodies)]
    batch = reach(batcher.client, submit(batcher.client, lines, url), "completed")
    for each, result in zip(lines, results(batcher.client, batch.output_file_id), strict=True):
        live = batcher.http.post(url, json=each["body"]).json()
        assert result["response"]["body"]["choices"] == live["choices"]


def test_one_keys_batches_do_not_hold_back_anothers(batcher):
    client, other = batcher.client, batcher.client.with_options(api_key="k2")
    many = [submit(client, [line("long", **ENDLESS)]) for _ in range(5)]
    wait_until(lambda: batcher.metric("endturn_requests_running") == 4, "it has every worker")
    reach(other, submit(other, [line("a")]), "completed")
    statuses = [client.batches.retrieve(batch.id).status for batch in many]
    assert statuses == [*["in_progress"] * 4, "validating"]
    for batch in reversed(many):
        client.batches.cancel(batch.id)
    for batch in many:
        reach(client, batch, "cancelled")


def test_batch_slows_to_one_line_while_a_caller_is_served_and_expires(batcher, state_dir):
    with batcher.open_post(CHAT, line("", **ENDLESS, stream=True)["body"]) as caller:
        caller.recv(1)
        batch = submit(batcher.client, [line(f"{i}", **ENDLESS) for i in range(9)])
        reach(batcher.client, batch, "in_progress")
        wait_until(lambda: batcher.metric("endturn_requests_running") > 1, "a line runs")
        assert batcher.metric("endturn_requests_running") == 2
    with closing(sqlite3.connect(state_dir / "endturn.sqlite3")) as db, db:
        db.execute("UPDATE batches SET json = json_set(json, '$.expires_at', 0)")
    errors = results(batcher.client, reach(batcher.client, batch, "expired").error_file_id)
    assert [r["error"]["code"] for r in errors] == ["batch_expired"] * 9


def test_bad_request_is_refused_by_name(batcher):
    def upload(content, **fields):
        return batcher.http.post("/v1/files", files={"file": content}, data=fields)

    assert refusal(upload(b"x", purpose="vision"))[::2] == (400, "purpose")
    assert refusal(upload(b"x" * 30_000)) == (413, "limit_exceeded", "file")
    assert "--max-store-age" in upload(b"x", **{"expires_after[seconds]": 10**9}).text
    body = {"input_file_id": upload(b"x").json()["id"], "endpoint": "/metrics"}
    assert refusal(batcher.http.post("/v1/batches", json=body))[::2] == (400, "endpoint")
    uploads = [upload(b"x" * 19_000) for _ in range(11)]
    assert "--max-store-bytes" in uploads[-1].text
    for made in filter(lambda reply: reply.is_success, uploads):
        batcher.client.files.delete(made.json()["id"])


@needs_shared
def test_replies_fit_openais_schema(batcher):
    reach(batcher.client, submit(batcher.client, [line("a")]), "completed")
    assert violations("ListBatchesResponse", batcher.http.get("/v1/batches").json()) == []
    assert violations("ListFilesResponse", batcher.http.get("/v1/files").json()) == []


@pytest.mark.slow
def test_batch_survives_a_kill(tiny_checkpoint, tmp_path):
    flags = "--state-dir", tmp_path, "--max-num-seqs"
    lines = [line(f"{i}", max_tokens=20) for i in range(200)]
    with Server(tiny_checkpoint, *flags, 1) as first:
        batch = submit(first.client, lines)
        wait_until(lambda: first.client.batches.retrieve(batch.id).request_counts.completed, "one")
        first.process.kill()
        first.process.wait()
    done = len(stored_results(tmp_path, batch))
    assert 0 < done < len(lines)
    with Server(tiny_checkpoint, *flags, 64) as second:
        output = results(second.client, reach(second.client, batch, "completed").output_file_id)
        assert second.metric("endturn_requests_total", route=CHAT) == len(lines) - done
    assert [r["custom_id"] for r in output] == [each["custom_id"] for each in lines]
