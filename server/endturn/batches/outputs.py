"""Turn a stored batch's results into the files that its caller downloads."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator

from endturn.batches.results import body_of
from endturn.store.batches import BatchStore
from endturn.store.leases import Lease
from endturn.store.objects import Object


async def write_outputs(
    store: BatchStore, lease: Lease, batch: Object
) -> tuple[Object, dict[str, Object]]:
    """Write a file each for the successes and the failures, if there are any.

    Returns the batch's final counts and usage, and the files by the field that names each.
    """
    lifetime = batch.get("output_expires_after", {}).get("seconds")
    tokens, lines = Counter[str](), Counter[str]()

    def add_usage(results: list[bytes]) -> None:
        for raw in results:
            tokens.update(count_tokens(body_of(raw).get("usage") or {}))

    async def content(kind: str) -> AsyncIterator[bytes]:
        async for results in store.results.in_order(lease.batch_id, succeeded=kind == "output"):
            await asyncio.to_thread(add_usage, results)
            lines[kind] += len(results)
            yield b"".join(results)

    outputs: dict[str, Object] = {}
    for kind in ("output", "error"):
        file = store.files.describe(f"{batch['id']}_{kind}.jsonl", "batch_output", lifetime)
        file["bytes"] = await store.files.contents.write(file["id"], content(kind), lease.check)
        if lines[kind]:
            outputs[f"{kind}_file_id"] = file
    total = max(batch["request_counts"]["total"], lines.total())
    counts = {"total": total, "completed": lines["output"], "failed": lines["error"]}
    usage = {
        "input_tokens": tokens["input"],
        "input_tokens_details": {"cached_tokens": tokens["cached"]},
        "output_tokens": tokens["output"],
        "output_tokens_details": {"reasoning_tokens": tokens["reasoning"]},
        "total_tokens": tokens["input"] + tokens["output"],
    }
    return {"request_counts": counts, "usage": usage}, outputs


def count_tokens(usage: Object) -> dict[str, int]:
    """Read the counts from the usage of any dialect."""
    read = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    written = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    apart = usage.get("cache_read_input_tokens") or 0
    return {
        "input": apart + (usage.get("prompt_tokens") or usage.get("input_tokens") or 0),
        "cached": apart + (read.get("cached_tokens") or 0),
        "output": usage.get("completion_tokens") or usage.get("output_tokens") or 0,
        "reasoning": written.get("reasoning_tokens") or 0,
    }
