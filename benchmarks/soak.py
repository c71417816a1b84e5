"""Send mixed load for a long time. Every answer must be right, and memory must level off."""

import argparse
import json
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from benchmarks import servers
from benchmarks.soak_requests import KINDS
from endturn.grammar.constraint import COMPILED_CACHE_MIB
from tests.support.models import write_tiny
from tests.support.server import ENGINE_FLAGS

CLIENTS = 8
SAMPLES = 120
# These two caches are made small, so that they are full early and a leak cannot hide behind them.
# On a CPU, oneDNN keeps a kernel of 0.28 MiB for each shape of multiply, and by default 1,024.
SMALL_KERNEL_CACHE = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64"}
SMALL_TOKEN_CACHE = ("--token-cache-bytes", "4M")
# Only these may grow. vLLM keeps 32 kernels for each of four linear layers, besides oneDNN's.
ALLOWED_MIB = {
    "kernels": 36,
    "compiled grammars": 2 * COMPILED_CACHE_MIB,
    "tokens, schemas and grammars as text": 4 + 8 + 16,
    "holes in the heaps": 64,
}
MAX_GROWTH_MIB, MAX_LATE_GROWTH_MIB = sum(ALLOWED_MIB.values()), 32


def memory_mib(target):
    """Return each process's anonymous memory.

    Pages of files are left out, since the kernel may drop them and so hide a leak. So are the
    grammar worker's children, which live for one job and share its pages.
    """
    sizes = {}
    for process in (target.process, *target.process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            if "endturn.grammar.worker" not in (process.parent() or process).cmdline():
                memory = process.memory_info()
                of_files = getattr(memory, "shared", 0)  # Only Linux reports this.
                sizes[f"{process.name()} {process.pid}"] = (memory.rss - of_files) / 2**20
    return sizes


def send(target, seed, is_over):
    """Act as one client. Return how many requests of each kind it sent, and the failures."""
    rng, sent, wrong = random.Random(seed), Counter(), []
    with httpx.Client(base_url=target.url, timeout=300) as http:
        while not is_over(sent):
            kind = KINDS[(seed + sent.total()) % len(KINDS)]
            sent[kind.__name__] += 1
            try:
                kind(http, target.model, rng)
            except Exception as error:
                wrong.append(f"{kind.__name__}: {error!r}"[:400])
    return sent, wrong


def soak(target, seconds):
    over = threading.Event()
    with ThreadPoolExecutor(CLIENTS) as pool:

        def clients(first_seed, is_over):
            return [pool.submit(send, target, first_seed + i, is_over) for i in range(CLIENTS)]

        # Each client first sends each kind once, so that lazy loading does not count as growth.
        results = [each.result() for each in clients(0, lambda sent: len(sent) == len(KINDS))]
        samples = [memory_mib(target)]
        running = clients(CLIENTS, lambda _: over.is_set())
        try:
            for _ in range(SAMPLES):
                time.sleep(seconds / SAMPLES)
                samples.append(memory_mib(target))
        finally:
            over.set()
        results += [each.result() for each in running]
    wrong = [failure for _, failures in results for failure in failures]
    memory, size = [sum(sample.values()) for sample in samples], SAMPLES // 4
    quarters = [statistics.median(memory[at : at + size]) for at in range(1, SAMPLES, size)]
    growth, late_growth = max(memory) - memory[0], quarters[3] - quarters[2]
    return {
        "holds": not wrong and growth <= MAX_GROWTH_MIB and late_growth <= MAX_LATE_GROWTH_MIB,
        "requests": sum((sent for sent, _ in results), Counter()),
        "wrong": len(wrong),
        "first_wrong": wrong[:5],
        "warm_mib": round(memory[0]),
        "growth_by_quarter_mib": [round(quarter - memory[0]) for quarter in quarters],
        "peak_growth_mib": round(growth),
        "growth_by_process_mib": {
            name: round(last - samples[0].get(name, 0)) for name, last in samples[-1].items()
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="for each engine")
    parser.add_argument("--engine", choices=ENGINE_FLAGS, action="append", help="default: both")
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny(Path(folder))
        for engine in arguments.engine or ENGINE_FLAGS:
            flags = [*ENGINE_FLAGS[engine], "--chat-template", "chatml-tools", *SMALL_TOKEN_CACHE]
            # The soak is about memory and answers, which a busy machine does not change.
            flags += ["--grammar-timeout", "120", "--stall-timeout", "400"]
            with servers.endturn(model, *flags, **servers.ONE_CORE, **SMALL_KERNEL_CACHE) as target:
                target.wait_until_up()
                results[engine] = soak(target, arguments.minutes * 60)
    print(json.dumps(results, indent=2))
    sys.exit(not all(result["holds"] for result in results.values()))


if __name__ == "__main__":
    main()
