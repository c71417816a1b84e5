"""`POST /v1/audio/transcriptions` and `/v1/audio/translations`."""

import asyncio
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endturn.backends.pool import Turn
from endturn.core.chunk import Usage
from endturn.core.request import Transcript
from endturn.dialects.audio import ChunkEvents, TextEvents, TranscriptionBody
from endturn.dialects.base import event
from endturn.dialects.errors import openai_error
from endturn.dialects.validation import validate
from endturn.http.admission import admitted
from endturn.http.content_log import log_prompts, log_transcript
from endturn.http.context import RequestContext, context_of
from endturn.http.form import as_typed, receive_form
from endturn.http.state import ServerState
from endturn.http.transport.stream_buffer import STREAM_HEADERS
from endturn.http.waiting import holding


class AudioRoute(Response):
    """Reads a recording from a form, and answers with its text, whole or streamed."""

    def __init__(self, state: ServerState, shape: type[TranscriptionBody]) -> None:
        self.background = None
        self._state = state
        self._shape = shape

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, context, shape = self._state, context_of(scope), self._shape
        limit = "--max-body-bytes", state.settings.limits.max_body_bytes
        async with receive_form(Request(scope, receive), state, *limit) as (file, fields):
            data = {k: v if k in shape.model_fields else as_typed(v) for k, v in fields.items()}
            body = validate(shape, data | {"file": await file.read()}, context.objections)
            context.adopt_id(body.request_id)
            context.requested_model = body.model
            served = state.resolve(body, context)
            speech = body.to_speech(context.objections)
            log_prompts(state.settings, context, [speech.earlier_text], speech.params)
            forces_usage = state.settings.enable_force_include_usage
            writer = body.stream_writer(context.id, served.name, forces_usage=forces_usage)
            stream = _TextStream(context, writer, is_on=body.stream and not speech.is_timed)
            context.end_if_client_leaves()
            running = state.metrics.series[served.model].running
            with (
                admitted(context, speech.params.beam_width),
                state.sequences.borrow(context, speech.params.beam_width),
                running.track_inprogress(),
            ):
                with holding(state, context) as turn:
                    if turn:
                        await stream.wait_for(turn, state.keep_alive.interval)
                    transcript = await served.transcriber.transcribe(
                        speech, context.objections, stream.add
                    )
                context.usage = _usage_of(transcript)
        served.model.is_warm |= bool(transcript.segments)
        log_transcript(state.settings, context, transcript.text)
        if stream.is_on:
            await stream.end(transcript)
        else:
            content, media_type = body.reply(transcript)
            await Response(content, media_type=media_type)(scope, receive, send)


def _usage_of(transcript: Transcript) -> Usage:
    return Usage(
        prompt_tokens=transcript.prompt_tokens,
        completion_tokens=transcript.completion_tokens,
        audio_seconds=transcript.duration,
    )


@dataclass(slots=True)
class _TextStream:
    """Streams a transcript. It starts at the first text, so a refusal can still be a status."""

    context: RequestContext
    writer: TextEvents | ChunkEvents
    is_on: bool
    has_text: bool = False

    async def wait_for(self, turn: Turn, keep_alive: float) -> None:
        """Wait until the model is loaded. A stream gets a keep-alive at each interval."""
        while self.is_on and keep_alive and not (await asyncio.wait([turn], timeout=keep_alive))[0]:
            await self._send(b": keep-alive\n\n", more=True)
        await turn

    async def add(self, text: str, so_far: Transcript) -> None:
        self.context.usage = _usage_of(so_far)  # It counts even if the client leaves now.
        delta = text if self.has_text else text.lstrip()
        if self.is_on and delta:
            self.has_text = True
            await self._send(self.writer.piece(delta, so_far), more=True)

    async def end(self, transcript: Transcript) -> None:
        await self._send(self.writer.end(transcript), more=False)

    async def _send(self, events: bytes, *, more: bool) -> None:
        context = self.context
        if not context.status:
            start = {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
            await context.send(start)
            context.error_event = lambda error: event(openai_error(error))
        await context.send({"type": "http.response.body", "body": events, "more_body": more})
