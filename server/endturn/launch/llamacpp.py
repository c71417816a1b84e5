"""Start llama.cpp from a model's options."""

import logging

from endturn.engines.base import Engine
from endturn.engines.llamacpp.command import LlamaCppSettings, checked_flags, find_program
from endturn.launch.options import ModelOptions
from endturn.model.checkpoint import Checkpoint

log = logging.getLogger(__name__)

# These defaults are small because llama.cpp allocates every slot's whole context at once, and often
# runs on a laptop.
_SLOTS = 4
_CONTEXT = 8192


async def start_llamacpp(checkpoint: Checkpoint, options: ModelOptions) -> Engine:
    from endturn.engines.llamacpp.engine import LlamaCppEngine
    from endturn.engines.llamacpp.splitting import settle_splitting

    assert checkpoint.gguf is not None
    settings = LlamaCppSettings(
        program=find_program(options.llama_server),
        context_length=_context_length(options.max_model_len, checkpoint),
        slots=options.max_num_seqs or _SLOTS,
        flags=checked_flags(options.engine_flags),
        separates_caches=options.separates_caches,
    )
    if options.separates_caches and {"--cache-ram", "-cram"}.intersection(settings.flags):
        log.warning("--cache-ram is unused, since all keys would share it. See --share-caches.")
    if not (options.tokenizer or options.tokenizer_revision):
        await settle_splitting(checkpoint, settings.program)
    return await LlamaCppEngine.launch(checkpoint, checkpoint.gguf, settings)


def _context_length(wanted: int | None, checkpoint: Checkpoint) -> int:
    if wanted is None or wanted < 0:
        return min(checkpoint.context_length or _CONTEXT, _CONTEXT)
    return checkpoint.check_context(wanted)
