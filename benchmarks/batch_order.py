"""Count the prompt tokens that vLLM computes for a batch of several questions a document.

The cache holds a third of the documents. Each way to run the batch gets the file sorted by
document and shuffled, and is compared with stock vLLM's server on the sorted file.
"""

import json
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
from transformers import AutoTokenizer

from benchmarks import conversation, servers
from tests.batches.lines import CHAT, as_file, parsed
from tests.support.models import write_tiny
from tests.support.server import ENDTURN, environment

DOCUMENTS, QUESTIONS, DOCUMENT_TOKENS, SYSTEM_TOKENS = 60, 8, 2000, 300
BLOCK_TOKENS, SEQUENCES = 32, 32
FLAGS = (
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", 4096),
    *("--max-num-seqs", SEQUENCES, "--block-size", BLOCK_TOKENS),
    *("--num-gpu-blocks-override", DOCUMENTS // 3 * DOCUMENT_TOKENS // BLOCK_TOKENS),
)


def files(model):
    """Return the same lines in two orders. Each order has a salt, so it finds the cache cold."""
    tokenizer = AutoTokenizer.from_pretrained(model)

    def text(i, tokens):
        source = conversation.step(f"Document {i}", 10 * i, 20_000).result
        return tokenizer.decode(tokenizer.encode(source)[:tokens])

    system = {"role": "system", "content": text(DOCUMENTS, SYSTEM_TOKENS)}
    documents = [text(i, DOCUMENT_TOKENS) for i in range(DOCUMENTS)]
    asked = [f"{d}\n\nWhat does line {q + 1} do?" for d in documents for q in range(QUESTIONS)]

    def line(salt, i, content):
        messages = [system, {"role": "user", "content": content}]
        body = {"model": str(model), "messages": messages, "max_tokens": 4, "cache_salt": salt}
        return {"custom_id": f"{i}", "method": "POST", "url": CHAT, "body": body}

    orders = {"sorted": asked, "shuffled": random.Random(0).sample(asked, len(asked))}
    return {name: [line(name, *each) for each in enumerate(o)] for name, o in orders.items()}


def by_requests(client, lines):
    """Send the lines in the file's order, as many at once as `endturn batch` does."""

    def send(line):
        return client.post("/chat/completions", body=line["body"], cast_to=object)

    with ThreadPoolExecutor(2 * SEQUENCES) as pool:
        return [*pool.map(send, lines)]


def by_api(client, lines):
    file = client.files.create(file=("in.jsonl", as_file(lines)), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    while batch.status in ("validating", "in_progress"):
        time.sleep(1)
        batch = client.batches.retrieve(batch.id)
    return bodies(client.files.content(batch.output_file_id).text)


def by_command(model, lines):
    command = ENDTURN, "batch", model, "--engine", "vllm", *FLAGS, "-i", "-", "-o", "-"
    env = environment(**servers.ONE_CORE)
    run = subprocess.run([*map(str, command)], input=as_file(lines), capture_output=True, env=env)
    assert run.returncode == 0, run.stderr.decode()[-6000:]
    return bodies(run.stdout)


def bodies(results):
    return [result["response"]["body"] for result in parsed(results)]


def computed(replies):
    assert len(replies) == DOCUMENTS * QUESTIONS
    usages = [reply["usage"] for reply in replies]
    cached = sum((u.get("prompt_tokens_details") or {}).get("cached_tokens", 0) for u in usages)
    return sum(usage["prompt_tokens"] for usage in usages) - cached


def main():
    counts = []

    def measure(name, run, orders):
        for order, lines in orders.items():
            counts.append(tokens := computed(run(lines)))
            figures = {"prompt_tokens_computed": tokens, "ratio": round(tokens / counts[0], 3)}
            print(json.dumps({"server": name, "file": order, **figures}), flush=True)

    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny(Path(folder))
        orders, flags, env = files(model), (*FLAGS, "--api-key", servers.KEY), servers.ONE_CORE
        stock = servers.stock_vllm(model, *flags, "--enable-prompt-tokens-details", **env)
        ours = servers.endturn(model, "--engine", "vllm", *flags, **env)
        for name, target, run in ("vLLM", stock, by_requests), ("/v1/batches", ours, by_api):
            with target, openai.OpenAI(base_url=f"{target.url}/v1", api_key=servers.KEY) as client:
                target.wait_until_up()
                measure(name, partial(run, client), orders)
        measure("endturn batch", partial(by_command, model), orders)


if __name__ == "__main__":
    main()
