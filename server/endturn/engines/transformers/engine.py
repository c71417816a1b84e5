"""The `Engine` protocol over a thread that owns a transformers model."""

import asyncio
import logging
import threading
import time
import weakref
from concurrent.futures import Future
from typing import Any

import torch

from endturn.core.errors import UnavailableError, first_line
from endturn.engines.base import Capabilities, EngineRequest
from endturn.engines.lifetime import close_step
from endturn.engines.mailbox import Mailbox
from endturn.engines.media import DecodedMedia
from endturn.engines.transformers.default_dtype import DEFAULT_DTYPE
from endturn.engines.transformers.loading import (
    TransformersSettings,
    context_length,
    free_weights,
    load_model,
)
from endturn.engines.transformers.paths.choice import TRIAL_TEXT, choose_path
from endturn.engines.transformers.sampler import Sampler
from endturn.engines.transformers.scheduler import Outputs, ScheduledRow, Scheduler
from endturn.engines.transformers.vision import Vision
from endturn.grammar.compiler import GrammarCompiler
from endturn.model.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_CLOSED = "The engine has been closed."
PARAMS = frozenset(
    {
        *("temperature", "min_p", "top_k", "top_p", "seed", "min_tokens"),
        *("top_p_decay", "top_p_min", "top_p_reset_ids"),
        *("frequency_penalty", "presence_penalty", "repetition_penalty", "no_repeat_ngram_size"),
        *("logit_bias", "embedding_bias", "bad", "bad_token_ids", "allowed_token_ids"),
        *("structured_outputs", "logprobs", "top_logprobs", "repetition_detection"),
        *("prompt_logprobs", "logprob_token_ids", "cache_salt"),
    }
)


class TransformersEngine:
    """Runs a `Scheduler` on the model's thread, and delivers its outputs to the event loop."""

    name = "transformers"
    _loop: asyncio.AbstractEventLoop

    def __init__(self, checkpoint: Checkpoint, settings: TransformersSettings) -> None:
        """Load the model. This blocks, and needs no event loop."""
        self._born_at = time.monotonic()
        context = context_length(checkpoint, settings)
        self._checkpoint = checkpoint
        self._grammars = GrammarCompiler(checkpoint)
        self._streams: set[_Stream] = set()
        self._wake = threading.Event()
        self._failure: str | None = None
        self._steps = 0
        # The model also loads on that thread, since a second pool of OpenMP threads would slow the
        # first.
        loaded: Future[Scheduler] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(settings, loaded), name="model", daemon=True
        )
        self._thread.start()
        self._scheduler = loaded.result()
        self._modules = weakref.WeakSet(self._scheduler.model.modules())
        try:
            self._vision = vision = Vision(checkpoint, self._scheduler.model)
        except Exception:
            self.close()
            raise
        self.capabilities = Capabilities(
            PARAMS,
            context,
            vision.support,
            max_sequences=settings.max_num_seqs,
        )

    async def start(self, sequence: EngineRequest) -> "_Stream":
        matcher = await self._grammars.matcher(sequence.grammar, sequence.stop_ids)
        self.check_health()
        self._loop = asyncio.get_running_loop()
        stream = _Stream(sequence, Sampler(sequence, matcher), self._streams)
        self._scheduler.waiting.append(stream.row)
        self._wake.set()
        return stream

    async def attach_media(
        self, ids: list[int], media: DecodedMedia, _: object
    ) -> tuple[list[int], Any]:
        return await asyncio.to_thread(self._vision.attach, ids, media["image"])

    def check_health(self) -> None:
        if self._failure:
            raise UnavailableError(self._failure)

    def progress(self) -> int | None:
        return self._steps if not self._failure and self._scheduler.has_work else None

    async def aclose(self) -> None:
        self._fail(_CLOSED)
        await close_step(self.close)

    def close(self) -> None:
        """Wait for the model's thread to end its step, and free the weights and the caches."""
        self._failure = _CLOSED
        self._wake.set()
        self._thread.join()
        vars(self).pop("_scheduler", None)
        free_weights(self._modules, self._born_at)

    def _load(self, settings: TransformersSettings) -> Scheduler:
        trial_ids = self._checkpoint.tokenizer.encode(TRIAL_TEXT)
        model, path = choose_path(lambda: load_model(self._checkpoint, settings), trial_ids)
        with torch.inference_mode():
            return Scheduler(
                model,
                path,
                max_rows=settings.max_num_seqs,
                cache_bytes=settings.kv_cache_memory_bytes,
            )

    def _run(self, settings: TransformersSettings, loaded: Future[Scheduler]) -> None:
        try:
            loaded.set_result(self._load(settings))
        except BaseException as error:  # A checkpoint's own code may even call `sys.exit`.
            loaded.set_exception(error)
            return
        try:
            with torch.inference_mode():
                while not self._failure:
                    self._wake.wait()
                    self._wake.clear()
                    while self._scheduler.has_work and not self._failure:
                        with DEFAULT_DTYPE.kept():
                            self._loop.call_soon_threadsafe(_deliver, self._scheduler.step())
                        self._steps += 1
        except Exception as error:
            log.exception("The model's thread died.")
            self._loop.call_soon_threadsafe(self._fail, f"The engine died: {first_line(error)}")

    def _fail(self, reason: str) -> None:
        self._failure = reason
        for stream in list(self._streams):
            stream.put(UnavailableError(reason))


class _Stream(Mailbox):
    def __init__(
        self, sequence: EngineRequest, sampler: Sampler, open_streams: set["_Stream"]
    ) -> None:
        super().__init__()
        self.row = ScheduledRow(sequence, sampler, self)
        self._open_streams = open_streams
        open_streams.add(self)

    async def aclose(self) -> None:
        await super().aclose()
        self.row.done = True
        self.row.wait.end()
        self._open_streams.discard(self)


def _deliver(outputs: Outputs) -> None:
    for row, output in outputs:
        row.mailbox.put(output)
