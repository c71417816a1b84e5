"""Runs a closed loop of chat clients, and measures what it costs the server's API process."""

import asyncio
import itertools
import json
import secrets
import time
from dataclasses import dataclass, field

import aiohttp
import numpy as np

from benchmarks.servers import KEY


@dataclass
class LoadResult:
    requests: int
    cpu_s: float = 0
    wall_s: float = 0
    tokens: int = 0
    events: int = 0
    first_token_s: list = field(default_factory=list)
    gaps_s: list = field(default_factory=list)

    @property
    def us_per_token(self):
        return round(self.cpu_s / self.tokens * 1e6, 1)

    @property
    def ms_per_request(self):
        return round(self.cpu_s / self.requests * 1e3, 2)

    @property
    def tokens_per_s(self):
        return round(self.tokens / self.wall_s, 1)

    @property
    def events_per_token(self):
        return round(self.events / self.tokens, 2)

    @property
    def writes_per_token(self):
        """Socket writes per token, counted as the client saw them arrive."""
        return round((len(self.gaps_s) + self.requests) / self.tokens, 2)

    @property
    def first_token_p99_ms(self):
        return _percentile_ms(self.first_token_s, 99)

    @property
    def gap_p50_ms(self):
        return _percentile_ms(self.gaps_s, 50)

    @property
    def gap_p99_ms(self):
        return _percentile_ms(self.gaps_s, 99)


def _percentile_ms(seconds, percent):
    return round(float(np.percentile(seconds, percent)) * 1000, 1)


def session_for(target):
    return aiohttp.ClientSession(
        target.url,
        headers={"Authorization": f"Bearer {KEY}"},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=600),
    )


def chat_body(target, tokens, *, stream=True, sentences=8, **fields):
    """Build a request with one of 900 prompts, so that a short run seldom hits a prefix cache."""
    text = f"{secrets.randbelow(900) + 100} Tell me about the history of the sea. " * sentences
    return {
        "model": target.model,
        "messages": [{"role": "user", "content": text}],
        "max_tokens": tokens,
        "temperature": 0,
        "stream": stream,
        **({"stream_options": {"include_usage": True}} if stream else {}),
        **fields,
    }


def drive(target, *, requests, clients, tokens, **fields):
    run = LoadResult(requests)

    async def client(session, turns):
        for _ in turns:
            body, sent = chat_body(target, tokens, **fields), time.perf_counter()
            async with session.post("/v1/chat/completions", json=body) as reply:
                reply.raise_for_status()
                pieces = [(time.perf_counter(), piece) async for piece in reply.content.iter_any()]
            payload = b"".join(piece for _, piece in pieces)
            if body["stream"]:
                events = [line for line in payload.split(b"\n") if line.startswith(b"data: {")]
                arrivals = [at for at, piece in pieces if _has_text(piece)]
                run.events += len(events)
                run.first_token_s += [at - sent for at in arrivals[:1]]
                run.gaps_s += [b - a for a, b in itertools.pairwise(arrivals)]
                payload = events[-1].removeprefix(b"data: ")
            produced = json.loads(payload)["usage"]["completion_tokens"]
            assert produced == tokens, f"asked for {tokens} tokens and got {produced}"
            run.tokens += produced

    async def main():
        turns = iter(range(requests))
        async with session_for(target) as session:
            cpu, wall = target.cpu_seconds(), time.perf_counter()
            await asyncio.gather(*(client(session, turns) for _ in range(clients)))
            run.cpu_s, run.wall_s = target.cpu_seconds() - cpu, time.perf_counter() - wall

    asyncio.run(main())
    return run


def _has_text(piece):
    return piece.count(b'"content":"') > piece.count(b'"content":""')
