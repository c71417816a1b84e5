"""Pushes tokens straight from vLLM's output loop, with no task or output objects per token."""

import asyncio
import functools
from array import array
from typing import Any

from vllm.envs import enable_envs_cache
from vllm.renderers import BaseRenderer
from vllm.v1.engine import EngineCoreOutput, core_client
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector, RequestState
from vllm.v1.metrics.stats import IterationStats

from endturn.engines.base import Delta, EngineRequest
from endturn.engines.vllm.private import expect_attributes, expect_parameters, expect_tested_release
from endturn.engines.vllm.stream import Stream, translate_error

# vLLM finds an output's logprobs by its position in the step's list, so this placeholder replaces
# each output that we take. No request has its id, so vLLM skips it like an aborted request's.
_TAKEN = EngineCoreOutput(request_id="", new_token_ids=[])


def check() -> None:
    expect_tested_release()  # A change of meaning here could give a caller another's output.
    expect_parameters(
        AsyncLLM.add_request,
        *("self", "request_id", "prompt", "params"),
        also=(
            *("lora_request", "priority", "session_id", "data_parallel_rank", "trace_headers"),
            *("arrival_time", "tokenization_kwargs", "prompt_text", "kv_hints"),
            *("reasoning_ended", "reasoning_parser_kwargs"),
        ),
    )
    expect_parameters(AsyncLLM.abort, "self", "request_id", internal=None)
    expect_parameters(
        OutputProcessor.process_outputs,
        *("self", "engine_core_outputs", "engine_core_timestamp", "iteration_stats"),
        also=("weight_version", "packed_logprobs", "first_output_idx"),
    )
    expect_parameters(
        IterationStats.update_from_output,
        *("self", "output", "engine_core_timestamp", "is_prefilling"),
        *("req_stats", "lora_states", "lora_name"),
    )
    expect_attributes(AsyncLLM, "output_processor")
    expect_attributes(OutputProcessor, "request_states", "lora_states")
    expect_attributes(RequestState, "stream_interval", "stats", "lora_name")
    expect_attributes(RequestOutputCollector, "request_id", "output", "put")
    expect_attributes(EngineCoreOutput, "request_id", "new_token_ids", "finish_reason")
    expect_attributes(BaseRenderer, "get_eos_token_id", "validate_token_ids")


class FastPath:
    """Takes a request's outputs, except its first and last, before vLLM's output processor.

    That processor wraps each token in two large objects, of which we would read one field. This
    class updates vLLM's statistics and skips the rest.
    """

    def __init__(self, llm: AsyncLLM, vocab_size: int) -> None:
        """Patch `llm`. The server must already refuse token ids that are not below `vocab_size`."""
        self._llm = llm
        self._processor = llm.output_processor
        self._streams: dict[str, tuple[RequestState, Stream]] = {}
        self._process_in_full = self._processor.process_outputs
        self._processor.process_outputs = self._process
        # Uncached, vLLM reads the environment at every step and its tokenizer for every request.
        enable_envs_cache()
        llm.renderer.get_eos_token_id = functools.cache(llm.renderer.get_eos_token_id)
        # If no id can be out of range, skip vLLM's own check, which takes 1.5 ms for 64,000 ids.
        highest = max(vocab_size - 1, llm.tokenizer.max_token_id)
        if highest < llm.model_config.get_vocab_size():
            llm.renderer.validate_token_ids = lambda *_, **__: None
        if getattr(core_client, "array", None) is array:
            core_client.array = _pack

    async def open(self, sequence: EngineRequest, arguments: dict[str, Any]) -> Stream:
        arguments["params"] = arguments.pop("sampling_params")
        try:
            collector = await self._llm.add_request(**arguments)
        except asyncio.CancelledError:
            await self._llm.abort(arguments["request_id"])
            raise
        except Exception as error:
            raise translate_error(error) from error
        return _PushedStream(sequence, collector, self)

    def add(self, request_id: str, stream: Stream) -> None:
        """Take over a request that has had its first output and wants no logprobs."""
        state = self._processor.request_states.get(request_id)
        if state and state.stream_interval == 1:  # Only vLLM's processor applies an interval.
            self._streams[request_id] = state, stream

    async def close(self, request_id: str, *, abort: bool) -> None:
        self._streams.pop(request_id, None)
        if abort and not self._llm.errored:
            await self._llm.abort(request_id, internal=True)

    def _process(
        self,
        outputs: list[EngineCoreOutput],
        at: float,
        stats: IterationStats | None,
        *more: Any,
        **named: Any,
    ) -> Any:
        streams, loras, others = self._streams, self._processor.lora_states, []
        for output in outputs:
            entry, ids = streams.get(output.request_id), output.new_token_ids
            if entry is None or not ids or output.finish_reason is not None:
                others.append(output)
                continue
            state, stream = entry
            if stats:  # The False says that the request is past its prefill.
                stats.update_from_output(output, at, False, state.stats, loras, state.lora_name)
            stream.put(Delta(ids))
            others.append(_TAKEN)
        return self._process_in_full(others, at, stats, *more, **named)


def _pack(kind: str, ids: Any) -> "array[Any]":
    """Pack a prompt to the same bytes as vLLM's call of `array`, in 1 ms less for 64,000 ids."""
    if kind != "i" or not isinstance(ids, list):
        return array(kind, ids)
    packed = array("I")  # Ids are never negative, and unsigned integers are packed faster.
    packed.fromlist(ids)
    return packed


class _PushedStream(Stream):
    def __init__(
        self, sequence: EngineRequest, collector: RequestOutputCollector, path: FastPath
    ) -> None:
        super().__init__(sequence)
        self._path = path
        self._request_id: str = collector.request_id
        collector.put = self._push
        if collector.output is not None:
            self._push(collector.output)

    async def aclose(self) -> None:
        await super().aclose()
        was_running, self.is_running = self.is_running, False
        await self._path.close(self._request_id, abort=was_running)

    def _push(self, output: Any) -> None:
        self.receive(output)
        if self.is_running and self._sequence.logprobs is None:
            self._path.add(self._request_id, self)
