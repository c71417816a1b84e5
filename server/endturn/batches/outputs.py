"""Turn a stored batch's results into the files that its caller downloads."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO

from pydantic_core import from_json

from endturn.batches.results import body_of, is_success
from endturn.store.files import FileStore
from endturn.store.objects import Object


def write_outputs(
    files: FileStore, batch: Object, results: Iterable[bytes]
) -> tuple[Object, dict[str, Object]]:
    """Write a file each for the successes and the failures, if there are any. This blocks.

    Returns the batch's final counts and usage, and the files by the field that names each.
    """
    lifetime = batch.get("output_expires_after", {}).get("seconds")
    tokens, lines = Counter[str](), Counter[str]()
    outputs: dict[str, Object] = {}
    opened: dict[str, BinaryIO] = {}
    with ExitStack() as stack:
        for raw in results:
            kind = "output" if is_success(raw) else "error"
            if kind not in opened:
                file = files.describe(f"{batch['id']}_{kind}.jsonl", "batch_output", lifetime)
                outputs[f"{kind}_file_id"] = file
                opened[kind] = stack.enter_context(files.writing(file))
            opened[kind].write(raw)
            lines[kind] += 1
            tokens.update(count_tokens(body_of(raw).get("usage") or {}))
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


def readable_results(file: BinaryIO) -> Iterator[bytes]:
    """Yield each line's latest result in the input's order, and skip what is damaged.

    This needs no input file, so it serves a batch that cannot go on.
    """
    offsets: dict[int, int] = {}
    offset = file.seek(0)
    for raw in file:
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            if raw.endswith(b"\n") and isinstance(body_of(raw), dict):
                offsets[int(from_json(raw)["id"].rpartition("_")[2])] = offset
        offset += len(raw)
    for number in sorted(offsets):
        file.seek(offsets[number])
        yield file.readline()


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
