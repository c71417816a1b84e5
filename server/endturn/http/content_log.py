"""Log prompts and answers, under `--enable-log-requests` and `--enable-log-outputs`."""

import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from endturn.core.chunk import Chunk, join_chunks
from endturn.core.conversation import Chat, Message
from endturn.core.errors import shorten
from endturn.core.params import GenerationParams
from endturn.core.reply import Reply, Sink
from endturn.http.context import RequestContext
from endturn.http.settings import ServerSettings

log = logging.getLogger("endturn.contents")
log.setLevel(logging.INFO)  # The flags ask for these lines, whatever the level of the rest.

# Only these fields of a borrowed route's body are read, so that no media and no salt are logged.
_TEXT_FIELDS = (
    *("prompt", "query", "queries", "text_1", "data_1", "text_2", "data_2", "documents", "items"),
    *("input", "inputs", "texts", "messages", "content", "text"),
)


def log_prompts(
    settings: ServerSettings,
    context: RequestContext,
    prompts: Iterable[Chat | str | list[int]],
    params: GenerationParams | None = None,
) -> None:
    """Write a request's prompts as one line, if the settings ask for that."""
    if not settings.enable_log_requests:
        return
    limit = settings.max_log_len
    shown = [_chat(each, limit) if isinstance(each, Chat) else each[:limit] for each in prompts]
    numbers = {
        name: value
        for name, field in GenerationParams.model_fields.items()
        if isinstance(value := getattr(params, name, None), int | float) and value != field.default
    }
    suffix = params and params.suffix and params.suffix[:limit]
    _write(context, "request", prompts=shown, suffix=suffix, params=numbers)


def texts_in(value: Any) -> Iterator[str | list[int]]:
    """Yield the texts and the lists of token ids in a body that one of vLLM's handlers takes."""
    if isinstance(value, dict):
        for name in _TEXT_FIELDS:
            yield from texts_in(value.get(name))
    elif isinstance(value, list) and not all(isinstance(item, int) for item in value):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, str) and value.startswith("data:"):
        yield "<media>"
    elif isinstance(value, str | list):
        yield value


def log_answers(
    settings: ServerSettings, context: RequestContext, reply: Reply, *, is_stream: bool
) -> None:
    """Have each of the reply's choices logged. If the settings do not ask, this adds no work."""
    if settings.enable_log_outputs:
        answers = _Answers(context, settings.max_log_len, is_stream and settings.enable_log_deltas)
        reply.add_filter(answers.filter)
        reply.own(answers)


def log_transcript(settings: ServerSettings, context: RequestContext, text: str) -> None:
    if settings.enable_log_outputs:
        _write(context, "output", index=0, text=text[: settings.max_log_len])


class _Answers:
    """Gathers each choice, and logs it when it finishes or when its reply is cut short."""

    def __init__(self, context: RequestContext, limit: int | None, logs_deltas: bool) -> None:
        self._context, self._limit, self._logs_deltas = context, limit, logs_deltas
        self._pieces: dict[int, list[Chunk]] = {}

    def filter(self, sink: Sink) -> Sink:
        def forward(chunk: Chunk) -> None:
            # It is a copy because a later filter may change the chunk.
            piece = Chunk(chunk.index, chunk.text, chunk.token_ids, chunk.finish_reason)
            piece.reasoning, piece.tool_calls = chunk.reasoning, chunk.tool_calls
            self._pieces.setdefault(chunk.index, []).append(piece)
            if self._logs_deltas and (piece.text or piece.reasoning or piece.tool_calls):
                self._log("delta", piece)
            if chunk.finish_reason:
                self._log("output", join_chunks(self._pieces.pop(chunk.index)))
            sink(chunk)

        return forward

    async def aclose(self) -> None:
        while self._pieces:
            self._log("output", join_chunks(self._pieces.popitem()[1]))

    def _log(self, event: str, chunk: Chunk) -> None:
        cut, has_ids = _Allowance(self._limit), logging.getLogger("endturn").level == logging.DEBUG
        _write(
            self._context,
            event,
            index=chunk.index,
            reasoning=cut(chunk.reasoning),
            text=cut(chunk.text),
            tool_calls=[cut.call(call.name, call.arguments) for call in chunk.tool_calls or ()],
            token_ids=has_ids and chunk.token_ids[: self._limit],
            finish_reason=chunk.finish_reason,
        )


class _Allowance:
    """Cuts the texts of one prompt or answer to `--max-log-len` characters in all."""

    def __init__(self, limit: int | None) -> None:
        self.left = sys.maxsize if limit is None else limit

    def __call__(self, text: str) -> str:
        kept = text[: self.left]
        self.left -= len(kept)
        return kept

    def call(self, name: str, arguments: str) -> dict[str, str]:
        return {"name": self(name), "arguments": self(arguments)}


def _chat(chat: Chat, limit: int | None) -> dict[str, Any]:
    cut = _Allowance(limit)
    messages = [_message(message, cut) for message in chat.messages if cut.left]
    return _filled(messages=messages, tools=[cut(tool.name) for tool in chat.tools if cut.left])


def _message(message: Message, cut: _Allowance) -> dict[str, Any]:
    # A URL is left out too, since it is either the bytes themselves or may be signed.
    parts = (part if isinstance(part, str) else f"<{part.modality}>" for part in message.parts)
    return _filled(
        role=shorten(message.role),
        reasoning=cut(message.reasoning),
        content=cut("\n".join(parts)),
        tool_calls=[cut.call(call.name, call.arguments_text) for call in message.tool_calls],
    )


def _filled(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value or type(value) is int}


def _write(context: RequestContext, event: str, **fields: Any) -> None:
    head = {"time": round(time.time(), 3), "level": "info", "request_id": context.id}
    # JSON's escapes keep the text from forging a line.
    log.info("%s", json.dumps(head | _filled(event=event, **fields), separators=(",", ":")))
