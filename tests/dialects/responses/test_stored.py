"""Stored responses, as the SDK uses them."""

import re
import sqlite3
from contextlib import closing

import openai
import pytest

from endturn.store.database import FILE_NAME
from tests.dialects.responses.asking import NO_THOUGHT, post, respond, say_call, streamed
from tests.dialects.weather import BUSY_TURN, RESPONSES_TOOL
from tests.support import models
from tests.support.openapi import violations
from tests.support.scripted import COMMAND, say
from tests.support.server import Server, endturn, refusal, wait_until
from tests.support.shared import needs_shared

HI = say(NO_THOUGHT + "Hi.")
GONE = (400, "previous_response_not_found", "previous_response_id")


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("stream", [False, True])
def test_three_ways_to_go_on_make_one_prompt(scripted, stream):
    tools = {"tools": [RESPONSES_TOOL]}
    first = respond(scripted, stream, input=say(BUSY_TURN), instructions="Not kept.", **tools)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
        for call in first.output[2:]
    ]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    ways = [
        {"input": [user(say(BUSY_TURN)), *first.output, *results]},
        {"input": [user(say(BUSY_TURN)), *references, *results]},
        {"input": results, "previous_response_id": first.id},
    ]
    counter = scripted.client.responses.input_tokens
    counts = {respond(scripted, False, **way, **tools).usage.input_tokens for way in ways}
    assert counts == {counter.count(**way, **tools).input_tokens for way in ways}
    assert len(counts) == 1


def test_retrieved_response_is_the_one_that_was_sent(scripted):
    body = {"input": say_call("patch", input="a"), "tools": [{"type": "custom", "name": "patch"}]}
    for sent in (post(scripted, **body).json(), streamed(scripted, **body)[-1]["response"]):
        assert scripted.http.get(f"/v1/responses/{sent['id']}").json() == sent


@pytest.mark.parametrize("stream", [False, True])
def test_header_names_the_response_only_if_it_is_stored(scripted, stream):
    kept, lost = (post(scripted, input=HI, stream=stream, store=store) for store in (True, False))
    assert kept.headers["X-Endturn-Response-Id"] == re.search(r"resp_\w+", kept.text)[0]
    assert "X-Endturn-Response-Id" not in lost.headers


def test_conversation_outlives_a_deleted_response(scripted):
    api = scripted.client.responses
    first = api.create(input=HI)
    second = api.create(input="Again.", previous_response_id=first.id)
    api.delete(first.id)
    for action in (api.retrieve, api.delete, api.input_items.list):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            action(first.id)
    assert refusal(post(scripted, input="Hi", previous_response_id=first.id)) == GONE
    assert api.create(input="More.", previous_response_id=second.id).output_text == "Hi."


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_sdk_pages_through_the_input(scripted, order):
    api = scripted.client.responses
    first = api.create(input=[user("a"), user("b") | {"id": "own"}, user(HI)])
    second = api.create(input=[user("a"), user("a")], previous_response_id=first.id)
    texts = [item.content[0].text for item in api.input_items.list(second.id, limit=2, order=order)]
    assert texts[:: 1 if order == "asc" else -1] == ["a", "b", HI, "Hi.", "a", "a"]


@needs_shared
def test_listed_input_fits_openais_schema(scripted):
    first = respond(scripted, False, input=say(BUSY_TURN), tools=[RESPONSES_TOOL])
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "a"}
    second = respond(scripted, False, input=[result], previous_response_id=first.id)
    page = scripted.http.get(f"/v1/responses/{second.id}/input_items").json()
    assert (len(page["data"]), violations("ResponseItemList", page)) == (6, [])


@pytest.mark.parametrize("query", ["limit=0", "limit=x", "order=up", "after=nothing", "limt=2"])
def test_bad_query_is_refused_by_name(scripted, query):
    stored = respond(scripted, False, input=HI)
    reply = scripted.http.get(f"/v1/responses/{stored.id}/input_items?{query}")
    assert refusal(reply)[::2] == (400, query.partition("=")[0])


def test_caller_cannot_choose_a_stored_id(scripted):
    chosen = [
        post(scripted, {"X-Request-Id": "a"}, input=HI),
        post(scripted, input=HI, request_id="a"),
    ]
    assert all(re.fullmatch("resp_[0-9a-f]{32}", reply.json()["id"]) for reply in chosen)
    assert post(scripted, input=HI, request_id="a", store=False).json()["id"] == "resp_a"
    assert scripted.http.get("/v1/responses/resp_a").status_code == 404

    post(scripted, input=[user(HI) | {"id": "msg_own"}])
    reply = post(scripted, input=[user(HI), {"type": "item_reference", "id": "msg_own"}])
    assert refusal(reply) == (404, "item_not_found", "input[1]")


def test_websocket_gets_the_status_at_which_codex_falls_back(scripted):
    headers = {"Connection": "Upgrade", "Upgrade": "websocket"}
    assert scripted.http.get("/v1/responses", headers=headers).status_code == 426


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = models.copy_smol(tmp_path_factory.mktemp("stored"), weights=False)
    return lambda *flags, **options: Server(folder, *flags, command=COMMAND, **options)


@pytest.mark.slow
def test_store_keeps_keys_apart_holds_its_bounds_and_goes_with_the_server(start, tmp_path):
    flags = ["--api-key", "other", "--max-store-bytes", "200K", "--max-messages", 4]
    with start(*flags, key="own", env={"TMPDIR": str(tmp_path)}) as server:
        [folder] = tmp_path.glob("endturn-store-*")
        assert folder.stat().st_mode & 0o077 == 0
        first = post(server, input=say("Hi") + "KEPT").json()
        post(server, input=say("Hi") + "PRIVATE", store=False)
        on_disk = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
        assert (b"KEPT" in on_disk, b"PRIVATE" in on_disk) == (True, False)

        other, path = {"Authorization": "Bearer other"}, f"/v1/responses/{first['id']}"
        for method, url in [("GET", path), ("DELETE", path), ("GET", f"{path}/input_items")]:
            assert server.http.request(method, url, headers=other).status_code == 404
        assert refusal(post(server, other, input="Hi", previous_response_id=first["id"])) == GONE
        assert post(server, other, input=[{"id": first["output"][0]["id"]}]).status_code == 404
        assert server.http.get(path).json() == first

        reply = post(server, input=[user("Hi")] * 3, previous_response_id=first["id"])
        assert refusal(reply) == (400, "limit_exceeded", "previous_response_id")

        reply = post(server, input=say("Hi"), metadata={"a": "a" * 300_000})
        assert (reply.json()["store"], reply.headers["x-endturn-ignored"]) == (False, "store")
        for _ in range(3):
            last = post(server, input=say("Hi"), metadata={"a": "a" * 90_000}).json()
        assert refusal(post(server, input="Hi", previous_response_id=first["id"])) == GONE
        assert server.http.get(f"/v1/responses/{last['id']}").status_code == 200

        # A short request that names a file would copy all of it into the conversation.
        file = server.client.files.create(file=("a.txt", b"a" * 120_000), purpose="user_data")
        made = server.client.conversations.create()
        part = {"type": "input_file", "file_id": file.id}
        reply = post(server, input=[user([part])], conversation=made.id)
        assert refusal(reply) == (400, "limit_exceeded", "conversation")

        with closing(sqlite3.connect(folder / FILE_NAME)) as damaging:
            damaging.execute("DROP TABLE responses")
        reply = post(server, input=say("Hi"))
        assert (reply.json()["store"], reply.headers["x-endturn-ignored"]) == (False, "store")
        assert refusal(server.http.get(path))[:2] == (500, "store_error")

        server.process.kill()
        wait_until(lambda: not folder.exists(), "the store is removed")


@pytest.mark.slow
def test_state_dir_lasts_until_the_age_limit(start, tmp_path):
    with start("--state-dir", tmp_path / "state") as server:
        first = post(server, input=say("Hi")).json()
    with start("--state-dir", tmp_path / "state") as server:
        assert (
            respond(server, False, input="?", previous_response_id=first["id"]).output_text == "Hi"
        )
    with start("--state-dir", tmp_path / "state", "--max-store-age", "1s") as server:
        assert refusal(post(server, input="?", previous_response_id=first["id"])) == GONE


@pytest.mark.slow
def test_no_store_keeps_nothing_and_says_so(start, tmp_path):
    with start("--no-store", env={"TMPDIR": str(tmp_path)}) as server:
        reply = post(server, input=say("Hi"), store=True)
        assert (reply.json()["store"], reply.headers["x-endturn-ignored"]) == (False, "store")
        for refused in (
            server.http.get(f"/v1/responses/{reply.json()['id']}"),
            post(server, input="Hi", previous_response_id=reply.json()["id"]),
            post(server, input="Hi", background=True),
            post(server, input="Hi", conversation="conv_a"),
            server.http.post("/v1/conversations"),
            post(server, input=[{"id": reply.json()["output"][0]["id"]}]),
        ):
            assert refused.is_client_error
            assert "--no-store" in refused.text
        assert not list(tmp_path.glob("endturn-store-*"))


def test_store_of_a_later_format_stops_the_start(tmp_path):
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as later:
        later.execute("PRAGMA user_version = 999")
    result = endturn("serve", models.SMOL, "--port", 0, "--state-dir", tmp_path)
    assert (result.returncode != 0, "in format 999" in result.stderr) == (True, True)
