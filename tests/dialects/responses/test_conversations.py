"""The Conversations API, as the SDKs use it."""

import subprocess

import openai
import pytest

from tests.dialects.responses.asking import NO_THOUGHT, post, respond
from tests.dialects.test_clients import FRAMEWORKS_PYTHON, OFFLINE
from tests.dialects.weather import BUSY_TURN, RESPONSES_TOOL
from tests.support.openapi import violations
from tests.support.scripted import say
from tests.support.server import environment, refusal
from tests.support.shared import needs_shared

HI = say(NO_THOUGHT + "Hi.")
AGENT = """
import asyncio, sys
import agents, openai

client = openai.AsyncOpenAI(base_url=sys.argv[1], api_key="none")
agents.set_default_openai_client(client)
settings = agents.ModelSettings(temperature=0, extra_body={"stop": [".", "\\n"]})
agent = agents.Agent(name="a", model="smol", model_settings=settings)

async def main():
    session, conversation = agents.OpenAIConversationsSession(), await client.conversations.create()
    for memory in ({"session": session}, {"conversation_id": conversation.id}):
        for text in ("What is the capital of France?", "And of Spain?"):
            result = await agents.Runner.run(agent, text, **memory)
            print(result.context_wrapper.usage.input_tokens)
    print((await session.pop_item())["role"], len(await session.get_items()))
    await session.clear_session()

asyncio.run(main())
"""


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def texts(client, conversation, **query):
    items = client.conversations.items.list(conversation.id, **query)
    return [item.content[0].text for item in items]


def test_conversation_is_made_changed_and_deleted(scripted):
    api = scripted.client.conversations
    made = api.create(items=[user("a")], metadata={"topic": "tides"})
    assert (api.retrieve(made.id), made.metadata) == (made, {"topic": "tides"})
    assert api.update(made.id, metadata={"b": "c"}).metadata == {"b": "c"}
    assert (api.retrieve(made.id).metadata, texts(scripted.client, made)) == ({"b": "c"}, ["a"])
    assert api.update(made.id, metadata=None).metadata == {}
    assert api.delete(made.id).deleted
    for action in (api.retrieve, api.delete, api.items.list):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            action(made.id)
    reply = post(scripted, input=HI, conversation=made.id)
    assert refusal(reply) == (404, "conversation_not_found", "conversation")


def test_items_keep_their_order_and_each_has_an_id_of_its_own(scripted):
    client, api = scripted.client, scripted.client.conversations.items
    made = client.conversations.create()
    given = [user("a", id="own"), user("b", id="own"), user("c", id="no/path"), user("d")]
    added = api.create(made.id, items=given).data
    assert (added[0].id, len({item.id for item in added})) == ("own", 4)
    assert [api.retrieve(item.id, conversation_id=made.id) for item in added] == added
    assert api.delete(added[1].id, conversation_id=made.id) == made
    assert texts(client, made, limit=2, order="asc") == ["a", "c", "d"]
    assert texts(client, made, limit=1) == ["d", "c", "a"]
    with pytest.raises(openai.NotFoundError, match="has no item"):
        api.list(made.id, after=added[1].id)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("store", [False, True])
def test_response_reads_its_conversation_and_adds_to_it(scripted, stream, store):
    made = scripted.client.conversations.create(items=[user("a")])
    first = respond(scripted, stream, input=HI, conversation=made.id, store=store)
    second = respond(scripted, stream, input="b", conversation={"id": made.id}, store=store)
    assert second.conversation.id == made.id
    assert texts(scripted.client, made, order="asc") == ["a", HI, "Hi.", "b", "Hi."]
    assert scripted.client.conversations.items.list(made.id).first_id == second.output[0].id
    resent = respond(scripted, False, input=[user("a"), user(HI), *first.output, user("b")])
    assert second.usage.input_tokens == resent.usage.input_tokens


def test_refused_request_changes_nothing(scripted):
    made = scripted.client.conversations.create(items=[user(HI)])
    path = f"/v1/conversations/{made.id}"
    items = [user("a"), {"type": "computer_call"}]
    refused = {
        "items[1]": scripted.http.post(f"{path}/items", json={"items": items}),
        "items": scripted.http.post(f"{path}/items", json={}),
        "metadata": scripted.http.post(path, json={}),
        "n": post(scripted, input="a", conversation=made.id, n=2),
        "conversation": post(scripted, input="a", conversation=made.id, previous_response_id="a"),
    }
    assert [refusal(reply)[::2] for reply in refused.values()] == [(400, p) for p in refused]
    assert texts(scripted.client, made) == [HI]


@needs_shared
def test_replies_fit_openais_schema(scripted):
    made = scripted.http.post("/v1/conversations").json()
    path = f"/v1/conversations/{made['id']}"
    body = {"input": say(BUSY_TURN), "tools": [RESPONSES_TOOL], "conversation": made["id"]}
    response = post(scripted, **body).json()
    call_id = response["output"][2]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "a"}
    reference = {"type": "item_reference", "id": response["output"][1]["id"]}
    added = scripted.http.post(f"{path}/items", json={"items": [result, reference]}).json()
    page = scripted.http.get(f"{path}/items").json()
    assert len(page["data"]) == 7
    replies = [
        ("ConversationResource", made),
        ("Response", response),
        ("ConversationItemList", added),
        ("ConversationItemList", page),
        ("DeletedConversationResource", scripted.http.delete(path).json()),
    ]
    assert [each for pair in replies for each in violations(*pair)] == []


@pytest.mark.slow
def test_agents_sdk_remembers_by_session_and_by_conversation_id(agent_server):
    result = subprocess.run(
        [FRAMEWORKS_PYTHON, "-c", AGENT, f"{agent_server.url}/v1"],
        capture_output=True,
        text=True,
        env=environment(**OFFLINE),
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    *lengths, popped = result.stdout.splitlines()
    assert (lengths[:2], popped) == (lengths[2:], "assistant 3")
    # The second question is the shorter, so only the history can make its prompt longer.
    assert int(lengths[1]) > int(lengths[0])
