"""Many streams at once."""

import asyncio
import json

import aiohttp

from tests.support.models import CAT, force
from tests.support.server import wait_until


def long_stream(tokens):
    return {"prompt": "Hi", "max_tokens": tokens, "temperature": 0, "stream": True, **force(CAT)}


def outcome_of(text):
    """A stream's text, and how it ended: a finish reason, an error's code, or "cut"."""
    payloads = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
    events = [json.loads(payload) for payload in payloads]
    choices = [choice for event in events for choice in event.get("choices", ())]
    words = "".join(choice["text"] for choice in choices)
    if events and "error" in events[-1]:
        assert "[DONE]" not in text and not any(choice["finish_reason"] for choice in choices)
        return words, events[-1]["error"]["code"]
    return words, choices[-1]["finish_reason"] if text.endswith("[DONE]\n\n") else "cut"


def run_all(server, jobs):
    """Run each `job(session)` at once."""

    async def main():
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(
            server.url, headers=server.headers, connector=connector
        ) as session:
            return await asyncio.gather(*(job(session) for job in jobs))

    return asyncio.run(main())


def wait_until_idle(server):
    of_engine = ["vllm:num_requests_running"] if server.engine == "vllm" else []
    for name in ("endturn_requests_running", *of_engine):
        wait_until(lambda: server.metric(name) == 0, f"{name} is 0")  # noqa: B023
