"""Tokens per second through endturn, against a bare llama-server with the same settings.

Both servers stay up and take turns, so that a machine's drift falls on both. Each client streams
one greedy text completion of a fixed length.
"""

import argparse
import asyncio
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from tests.support.gguf import convert
from tests.support.models import copy_smol

CONTEXT = 512


def commands(args: argparse.Namespace) -> dict[str, list[object]]:
    slots = max(args.clients)
    threads = ["--threads", args.threads] if args.threads else []
    return {
        "bare": [
            *(args.llama_server, "--model", args.model, "--parallel", slots, *threads),
            *("--ctx-size", CONTEXT * slots, "--threads-http", 2 * slots + 2),
            *("--no-context-shift", "--no-webui", "--offline", "--log-verbosity", 1),
        ],
        "endturn": [
            *(Path(sys.executable).with_name("endturn"), "serve", args.model, *threads),
            *("--llama-server", args.llama_server, "--log-level", "warning"),
            *("--max-num-seqs", slots, "--max-model-len", CONTEXT),
        ],
    }


def spawn(command: list[object]) -> tuple[subprocess.Popen[bytes], str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port)]
    return subprocess.Popen(words, stdout=subprocess.DEVNULL), f"http://127.0.0.1:{port}"


@asynccontextmanager
async def serving(command: list[object]) -> AsyncIterator[aiohttp.ClientSession]:
    process, url = spawn(command)
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    try:
        async with aiohttp.ClientSession(url, connector=connector, raise_for_status=True) as http:
            while not await is_up(http):
                if process.poll() is not None:
                    raise SystemExit(f"{command[0]} exited with status {process.returncode}.")
                await asyncio.sleep(0.2)
            yield http
    finally:
        process.terminate()
        process.wait()


async def is_up(http: aiohttp.ClientSession) -> bool:
    with suppress(aiohttp.ClientError):
        async with http.get("/health"):
            return True
    return False


async def complete(http: aiohttp.ClientSession, prompt: str, tokens: int) -> int:
    body = {
        "prompt": prompt,
        "max_tokens": tokens,
        "ignore_eos": True,
        "temperature": 0,
        "top_k": 1,  # What endturn sends for a greedy request, and llama.cpp's fastest setting.
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with http.post("/v1/completions", json=body) as response:
        events = [line async for line in response.content if line.startswith(b"data: {")]
    return int(json.loads(events[-1][6:])["usage"]["completion_tokens"])


async def measure(http: aiohttp.ClientSession, clients: int, tokens: int, run: int) -> float:
    prompts = [f"{run}.{i} The history of the world begins" for i in range(clients)]
    started = time.perf_counter()
    counts = await asyncio.gather(*(complete(http, prompt, tokens) for prompt in prompts))
    return sum(counts) / (time.perf_counter() - started)


async def compare(
    servers: dict[str, aiohttp.ClientSession], clients: int, args: argparse.Namespace
) -> dict[str, object]:
    rates: dict[str, list[float]] = {name: [] for name in servers}
    for http in servers.values():
        await measure(http, clients, 2, run=0)
    for run in range(1, args.runs + 1):
        for name in sorted(servers, reverse=run % 2 == 0):
            rates[name].append(round(await measure(servers[name], clients, args.tokens, run), 2))
    ratios = [ours / bare for ours, bare in zip(rates["endturn"], rates["bare"], strict=True)]
    ratio = round(statistics.median(ratios), 3)
    return {"clients": clients, "tokens_per_second": rates, "median_ratio": ratio}


async def main(args: argparse.Namespace) -> None:
    command = commands(args)
    async with serving(command["bare"]) as bare, serving(command["endturn"]) as endturn:
        servers = {"bare": bare, "endturn": endturn}
        results = [await compare(servers, clients, args) for clients in args.clients]
    print(json.dumps({"settings": vars(args), "results": results}, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", metavar="MODEL.gguf", help="default: SmolLM2-135M")
    parser.add_argument("--llama-server", default=".tools/bin/llama-server", metavar="FILE")
    parser.add_argument("--threads", type=int, help="default: llama.cpp's own")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=32, help="in each completion")
    parser.add_argument("--runs", type=int, default=4, help="for each server and client count")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model is None:
            arguments.model = str(convert(copy_smol(Path(folder)), Path(folder, "smol.gguf")))
        asyncio.run(main(arguments))
