"""`input_file` parts."""

import base64

import pytest

from tests.dialects.responses.asking import NO_THOUGHT, post
from tests.support.scripted import say
from tests.support.server import refusal

TEXT = "Pegel: 3 m über Null.\n" + say(NO_THOUGHT + "Read.")


def encoded(content):
    return base64.b64encode(content).decode()


def asking(**part):
    return [{"role": "user", "content": [{"type": "input_file", **part}]}]


@pytest.mark.parametrize("start", ["", "data:text/plain;base64,", "data:;charset=utf-8;base64,"])
def test_text_file_reaches_the_prompt_with_its_name(scripted, start):
    items = asking(filename="a.txt", file_data=start + encoded(TEXT.encode("utf-8-sig")))
    reply = scripted.http.post("/v1/responses/explain", json={"input": items})
    assert f'<file name="a.txt">\n{TEXT}\n</file>' in reply.json()["prompt"]
    assert reply.json()["ignored"] == []


def test_uploaded_file_is_read_and_its_conversation_outlives_it(scripted):
    client = scripted.client
    file = client.files.create(file=("a.txt", TEXT.encode()), purpose="user_data")
    first = client.responses.create(input=asking(file_id=file.id))
    conversation = client.conversations.create(items=asking(file_id=file.id))
    assert (file.purpose, first.output_text) == ("user_data", "Read.")

    client.files.delete(file.id)
    for history in ({"previous_response_id": first.id}, {"conversation": conversation.id}):
        assert client.responses.create(input="Again.", **history).output_text == "Read."
    gone = post(scripted, input=asking(file_id=file.id))
    assert refusal(gone) == (404, "not_found", "input[0].content[0].file_id")


@pytest.mark.parametrize(
    ("part", "field"),
    [
        ({"file_data": encoded(b"%PDF-1.4 all ASCII")}, "file_data"),
        ({"file_data": encoded(b"\xff\xd8\xff")}, "file_data"),
        ({"file_data": encoded("text".encode("utf-16-le"))}, "file_data"),
        ({"file_data": "data:application/pdf;base64,QQ=="}, "file_data"),
        ({"file_data": "Not base64: é"}, "file_data"),
        ({"filename": "a.txt"}, "file_data"),
        ({"file_url": "http://127.0.0.1/a.txt"}, "file_url"),
    ],
)
def test_what_is_not_text_is_refused_by_name(scripted, part, field):
    assert refusal(post(scripted, input=asking(**part)))[::2] == (
        400,
        f"input[0].content[0].{field}",
    )


@pytest.mark.parametrize(
    ("part", "field"),
    [
        ({"type": "input_text", "text": "a", "file_data": "QQ=="}, "file_data"),
        ({"file_data": "QQ==", "text": "a"}, "text"),
        ({"file_data": "QQ==", "image_url": "data:,"}, "image_url"),
        ({"file_data": "QQ==", "file_url": "data:,"}, "file_url"),
    ],
)
def test_content_that_a_part_does_not_read_is_named(scripted, part, field):
    reply = scripted.http.post("/v1/responses/explain", json={"input": asking(**part)})
    assert reply.json()["ignored"] == [f"input[0].content[0].{field}"]


def test_uploaded_file_that_is_not_text_is_refused_by_name(scripted):
    file = scripted.client.files.create(file=("a.pdf", b"%PDF-1.4"), purpose="user_data")
    reply = post(scripted, input=asking(file_id=file.id))
    assert refusal(reply)[::2] == (400, "input[0].content[0].file_id")
    assert "'a.pdf' is not UTF-8 text" in reply.text
