"""Addresses, failures and output, against mock servers."""

import itertools
import json
import socket

import httpx
import pytest

from tests.client.command import check, having, report_on
from tests.client.proxy import chat_api, completion, error, serving

KEY = "sk-secret-0123456789"


def parrot(body):
    return completion("It is the same old answer, and it is the same every time.")


def complaint(result):
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("typed", "prefix"),
    [
        ("{host}", "/v1"),
        ("http://{host}/", "/v1"),
        ("{host}/v1/", "/v1"),
        ("http://{host}/v1/chat/completions", "/v1"),
        ("http://{host}/team", "/team/v1"),
        ("http://{host}/openai", "/openai"),
    ],
)
def test_the_url_is_taken_as_people_type_it(typed, prefix):
    with serving(chat_api(parrot, prefix=prefix)) as url:
        result = check(typed.format(host=url.removeprefix("http://")), "--json")
    assert json.loads(result.stdout)["url"] == url + prefix


@pytest.mark.parametrize("typed", ["", "ftp://127.0.0.1", "127.0.0.1:port", "127.0.0.1:99999"])
def test_a_malformed_url_is_explained(typed):
    assert "not an HTTP address" in complaint(check(typed))


def test_an_unreachable_server_is_explained():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "Cannot reach" in complaint(check(f"127.0.0.1:{deaf.getsockname()[1]}"))


def test_a_web_page_is_not_taken_for_a_reply():
    with serving(lambda request: httpx.Response(200, html="<h1>Welcome</h1>")) as url:
        assert "lists no models" in complaint(check(url))
        assert "not JSON" in complaint(check(url, "--model", "any"))


def test_the_model_must_be_chosen_and_must_exist():
    with serving(chat_api(lambda body: error(404, "no such model"), ["alpha", "beta"])) as url:
        assert "alpha, beta" in complaint(check(url))
        assert "Did you mean 'alpha'?" in complaint(check(url, "--model", "alpah"))


def test_the_key_is_sent_and_never_printed():
    api = chat_api(lambda body: completion(f"Your key is {KEY}"))

    def guarded(request):
        given = request.headers.get("authorization")
        return api(request) if given == f"Bearer {KEY}" else error(401, f"bad key: {given}")

    with serving(guarded) as url:
        assert "Pass --api-key" in complaint(check(url))
        assert "wrong-key" not in complaint(check(url, "--api-key", "wrong-key"))
        assert KEY not in complaint(check(url, "--api-key", f"{KEY}\n"))
        result = check(url, "--api-key", KEY)
    assert "Your key is [key]" in result.stdout
    assert KEY not in result.stdout + result.stderr


def test_the_servers_words_cannot_drive_the_terminal():
    def chat(body):
        return error(400, "no\x1b[2J\x9b") if "n" in body else completion("Hi\x1b]0;x\x07 \u202e.")

    with serving(chat_api(chat, ["mock\x1b[31m"])) as url:
        result = check(url)
    assert r"no\x1b[2J\x9b" in result.stdout
    assert result.stdout.replace("\n", "").isprintable()


def test_progress_goes_to_stderr_and_the_table_to_stdout():
    with serving(chat_api(parrot)) as url:
        result = check(url)
    assert result.returncode == 1
    assert "/20" in result.stderr
    assert ["logprobs", "ignored"] in [line.split()[:2] for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("text", "finish", "verdict"),
    [
        ("The capital of France is Paris.", "stop", "ends"),
        ("Paris.\nsystem\n\nuser\nI am writing a story", "length", "runs_on"),
        ("Paris.<|im_end|>\n<|im_start|>", "stop", "runs_on"),
        ("Paris.assistant\n\nAnything else?", "length", "runs_on"),
        ("<think>The user: they ask about France, so", "length", "inconclusive"),
    ],
)
def test_running_past_the_turn_is_reported(text, finish, verdict):
    assert report_on(lambda body: completion(text, finish))["end_of_turn"]["verdict"] == verdict


def test_swallowed_fields_are_told_from_admitted_ones():
    def candid(body):
        names = ", ".join(body.keys() & {"min_p", "no_such_parameter"})
        return completion("Paris.", headers={"x-endturn-ignored": names})

    assert report_on(parrot)["unknown_fields"]["verdict"] == "swallowed"
    report = report_on(candid)
    assert report["unknown_fields"]["verdict"] == "ignored"
    assert "X-Endturn-Ignored" in having(report, "ignored")["min_p"]


@pytest.mark.parametrize("name", ["stream", "max_tokens", "temperature", "seed"])
def test_refusing_a_field_that_probes_rely_on_spoils_no_other(name):
    report = report_on(lambda body: error(400, "no") if name in body else parrot(body))
    assert having(report, "refused").keys() == {name} - {"stream"}


def test_a_server_that_never_stops_is_hung_up_on():
    event = b'data: {"choices": [{"delta": {"content": " on"}}]}\n\n'
    sent = set()

    def endless(body):
        sent.update(body)
        headers = {"content-type": "text/event-stream"}
        return httpx.Response(200, headers=headers, content=itertools.repeat(event))

    report = report_on(endless)
    assert {"max_tokens", "max_completion_tokens"} <= having(report, "ignored").keys()
    assert report["completion_tokens"] < 3000
    assert "ignore_eos" not in sent


def test_a_server_that_cannot_be_hung_up_on_exhausts_the_budget():
    report = report_on(lambda body: completion("on " * 500))
    assert "max_tokens" in having(report, "ignored")
    assert "budget" in having(report, "inconclusive")["response_format"]
    assert report["completion_tokens"] <= 3000 + 501
