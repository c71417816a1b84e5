"""Tell a cross-encoder where the second text is, in the form that this release's worker reads."""

from typing import Any

from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids

from endturn.engines.vllm.private import expect_parameters


def check() -> None:
    expect_parameters(compress_token_type_ids, "token_type_ids")


def as_arguments(types: list[int]) -> dict[str, Any]:
    return {"compressed_token_type_ids": compress_token_type_ids(types)}
