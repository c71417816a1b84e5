"""A saved `endturn check --json` report decides what is forwarded."""

import pytest

from endturn.client.check.report import Finding, Report, Verdict
from tests.support.server import refusal
from tests.upstreams.conversation import SCHEMA, WEATHER
from tests.upstreams.upstream import relay

VERDICTS = {
    "max_tokens": Verdict.WORKS,
    "max_completion_tokens": Verdict.IGNORED,
    "top_k": Verdict.WORKS,
    "no_repeat_ngram_size": Verdict.WORKS,
    "temperature": Verdict.IGNORED,
    "seed": Verdict.INCONCLUSIVE,
    "min_p": Verdict.REFUSED,
    "response_format": Verdict.IGNORED,
}


@pytest.fixture(scope="module")
def server(mock, tmp_path_factory):
    findings = {name: Finding(verdict, "") for name, verdict in VERDICTS.items()}
    unknown = Finding(Verdict.INCONCLUSIVE, "")
    path = tmp_path_factory.mktemp("check") / "report.json"
    path.write_text(Report(mock.url, "large", findings, unknown, unknown, 0, 0).as_json())
    with relay("large", mock.url, "--upstream", path) as server:
        yield server


def test_what_works_is_forwarded_under_the_name_that_works(server, upstream):
    fields = {"top_k": 5, "no_repeat_ngram_size": 2}
    assert server.post_chat(max_tokens=None, max_completion_tokens=3, **fields).status_code == 200
    assert upstream.body.items() >= {"max_tokens": 3, **fields}.items()


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"temperature": 0}, "temperature"),
        ({"seed": 1}, "seed"),
        ({"min_p": 0.1}, "min_p"),
        ({"top_p": 0.1}, "top_p"),
        ({"response_format": SCHEMA}, "response_format"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"tools": [WEATHER]}, "tools[0].strict"),
        ({"tools": [WEATHER], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "parallel_tool_calls": False}, "parallel_tool_calls"),
    ],
)
def test_what_is_not_known_to_work_is_refused(server, upstream, fields, name):
    assert refusal(server.post_chat({"X-Endturn-On-Unsupported": "error"}, **fields)) == (
        400,
        "unsupported_parameter",
        name,
    )


def test_tools_are_offered_without_promises(server, upstream):
    server.post_chat({"X-Endturn-On-Unsupported": "warn"}, tools=[WEATHER], tool_choice="required")
    [tool] = upstream.body["tools"]
    assert (upstream.body["tool_choice"], "strict" in tool["function"]) == ("auto", False)
