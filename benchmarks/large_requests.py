"""Measure what a large request costs, and how long it keeps other requests waiting."""

import json
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks import servers
from tests.support.models import write_tiny


def chat(messages, words):
    return {"messages": [{"role": "user", "content": "word, " * words}] * messages, "max_tokens": 1}


TRIALS = {
    "1,000 messages": ("/tokenize", {"messages": chat(1000, 5)["messages"]}),
    "10,000 messages": ("/tokenize", {"messages": chat(10_000, 5)["messages"]}),
    "a 60 kB prompt": ("/tokenize", {"prompt": "word, " * 10_000}),
    "a 600 kB prompt": ("/tokenize", {"prompt": "word, " * 100_000}),
    "a 30 MB prompt": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "word " * 6_000_000}]},
    ),
    "100,000 messages": ("/v1/chat/completions", chat(100_000, 1)),
    "500,000 empty lists": ("/v1/chat/completions", chat(1, 1) | {"metadata": [[]] * 499_000}),
}


def trial(target, route, content):
    done = threading.Event()

    def watch():
        longest, peak = 0, 0
        with httpx.Client() as http:
            while not done.is_set():
                asked = time.perf_counter()
                http.get(f"{target.url}/health").raise_for_status()
                longest = max(longest, time.perf_counter() - asked)
                peak = max(peak, target.resident_bytes())
                time.sleep(0.002)
        return longest, peak

    with ThreadPoolExecutor() as pool, httpx.Client(timeout=120) as http:
        before, watcher = target.resident_bytes(), pool.submit(watch)
        time.sleep(0.3)
        sent = time.perf_counter()
        status = http.post(target.url + route, content=content).status_code
        taken = time.perf_counter() - sent
        time.sleep(0.1)
        done.set()
        longest, peak = watcher.result()
    return {
        "status": status,
        "ms": round(taken * 1000),
        "longest_stall_ms": round(longest * 1000),
        "peak_extra_mib": round((peak - before) / 2**20),
    }


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.endturn(write_tiny(Path(folder)), "--engine", "transformers") as target,
    ):
        target.wait_until_up()
        trial(target, "/tokenize", json.dumps({"prompt": "word " * 2000}))
        results = {
            n: trial(target, route, json.dumps(body).encode())
            for n, (route, body) in TRIALS.items()
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
