"""The request and the reply formats of `/v1/audio/transcriptions` and `/translations`."""

import html
import math
import time
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json, to_json

from endturn.core.objections import Objections
from endturn.core.params import NEUTRAL, NOT_WITH, GenerationParams, Items, Listed
from endturn.core.params.types import Scalar
from endturn.core.request import Speech, Transcript
from endturn.dialects.base import Body, event
from endturn.dialects.unknown_fields import UnsupportedField, ignorable

_SPEAKERS = "speaker identification is not supported."
_JSON, _TEXT = "application/json", "text/plain; charset=utf-8"
_DONE = b"data: [DONE]\n\n"
_STREAM_OPTIONS = ("stream_include_usage", "stream_continuous_usage_stats")
_SAMPLING = (
    *("top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("use_beam_search", "length_penalty", "ignore_eos", "vllm_xargs"),
)
_VLLM_FIELDS = frozenset(
    (*_STREAM_OPTIONS, *_SAMPLING, "n", "max_completion_tokens", "hotwords", "to_language")
)


def _as_in_chat(name: str) -> Any:
    """Declare a field with the default and the range of the generation parameter of that name."""
    return copy(GenerationParams.model_fields[name])


_FromJson = BeforeValidator(lambda value: from_json(value) if isinstance(value, str) else value)


class TranscriptionBody(Body):
    """A transcription request. It is sent as a form, so its values arrive as text."""

    TASK = "transcribe"
    VERB: ClassVar[Literal["transcribe", "translate"]] = "transcribe"
    CHUNK_OBJECT: ClassVar[str] = "transcription.chunk"
    HINTS = frozenset({"user"})
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        **dict.fromkeys(
            ("known_speaker_names", "known_speaker_references"), UnsupportedField(_SPEAKERS)
        ),
        "chunking_strategy": ignorable("a recording is always split at its pauses.", "auto"),
        "include": UnsupportedField("use verbose_json, which has each segment's avg_logprob."),
        "include_stop_str_in_output": ignorable("a transcript has no stop strings.", 0),
        "transcript_mode": UnsupportedField("Whisper has no modes. Set a style with 'prompt'."),
    }

    file: bytes
    language: str = ""
    to_language: str = ""
    prompt: str = ""
    hotwords: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    stream: bool = False
    stream_include_usage: bool = False
    stream_continuous_usage_stats: bool = False
    timestamp_granularities: Annotated[list[Literal["segment", "word"]], Listed] = []  # noqa: RUF012
    temperature: float = Field(0, ge=0, le=2)
    max_completion_tokens: int | None = Field(None, ge=1)
    seed: int | None = _as_in_chat("seed")
    top_p: float = _as_in_chat("top_p")
    top_k: int = _as_in_chat("top_k")
    min_p: float = _as_in_chat("min_p")
    frequency_penalty: float = _as_in_chat("frequency_penalty")
    presence_penalty: float = _as_in_chat("presence_penalty")
    repetition_penalty: float = _as_in_chat("repetition_penalty")
    ignore_eos: bool = _as_in_chat("ignore_eos")
    use_beam_search: bool = _as_in_chat("use_beam_search")
    n: int = _as_in_chat("beam_width")
    length_penalty: float = _as_in_chat("length_penalty")
    vllm_xargs: Annotated[dict[str, Scalar | Items[Scalar]], _FromJson] = _as_in_chat("vllm_xargs")

    def to_speech(self, objections: Objections) -> Speech:
        is_timed = self.response_format not in ("json", "text")
        if "word" in self.timestamp_granularities:
            reason = "word timestamps are not supported. Use 'segment'."
            objections.reject_unless_warn("timestamp_granularities", reason)
        elif self.timestamp_granularities and not is_timed:
            reason = "it needs response_format 'verbose_json'."
            objections.reject_unless_warn("timestamp_granularities", reason)
        if self.stream and is_timed:
            objections.reject_unless_warn("stream", "it needs response_format 'json' or 'text'.")
        for name in _STREAM_OPTIONS:
            if getattr(self, name) and (is_timed or not self.stream):
                objections.reject_if_strict(name, "it does nothing without stream.")
        target = self.to_language.lower()
        if self.VERB == "translate" and target not in ("", "en", "english"):
            objections.reject_unless_warn("to_language", "this model translates only into English.")
        elif self.VERB == "transcribe" and target not in ("", self.language.lower()):
            objections.reject_if_strict("to_language", "a transcript is in the spoken language.")
        if self.hotwords and not self.prompt:
            objections.client_names["prompt"] = "hotwords"
        earlier = f"{self.hotwords} {self.prompt}"
        return Speech(
            self.file, self.VERB, self.language, earlier, self._params(objections), is_timed
        )

    def _params(self, objections: Objections) -> GenerationParams:
        values = {name: getattr(self, name) for name in (*_SAMPLING, "temperature", "seed")}
        values["max_tokens"] = self.max_completion_tokens
        if not self.use_beam_search:
            for name in ("n", "length_penalty"):
                if getattr(self, name) != NEUTRAL[name]:
                    objections.reject_if_strict(name, "it does nothing without use_beam_search.")
            return GenerationParams(**values)
        unset = {**NEUTRAL, "temperature": 0}
        for name in NOT_WITH["beams"]:
            if values.get(name, unset[name]) != unset[name]:
                objections.reject_unless_warn(name, "beam search cannot apply it.")
                values[name] = unset[name]
        if self.stream:
            objections.reject_unless_warn("use_beam_search", "it cannot be combined with stream.")
            return GenerationParams(**values | {"use_beam_search": False})
        return GenerationParams(**values, beam_width=self.n)

    def stream_writer(
        self, request_id: str, model: str, *, forces_usage: bool
    ) -> "TextEvents | ChunkEvents":
        """Choose OpenAI's events, or vLLM's for a client that sends a field that only vLLM has."""
        if self.model_fields_set.isdisjoint(_VLLM_FIELDS):
            return TextEvents()
        head = {"id": f"{self.VERB}-{request_id}", "object": self.CHUNK_OBJECT, "model": model}
        return ChunkEvents(
            head | {"created": int(time.time())},
            final_usage=forces_usage or self.stream_include_usage,
            running_usage=self.stream_continuous_usage_stats,
        )

    def reply(self, transcript: Transcript) -> tuple[bytes, str]:
        """Return the transcript in the requested format, and its media type."""
        if self.response_format == "text":
            return f"{transcript.text}\n".encode(), _TEXT
        if self.response_format in ("srt", "vtt"):
            return _subtitles(transcript, is_vtt=self.response_format == "vtt").encode(), _TEXT
        fields: dict[str, Any] = {
            "text": transcript.text,
            "usage": {"type": "duration", "seconds": math.ceil(round(transcript.duration, 2))},
        }
        if self.response_format == "verbose_json":
            fields |= {
                "task": self.VERB,
                "language": transcript.language,
                "duration": round(transcript.duration, 2),
                "segments": [{"id": i, **s._asdict()} for i, s in enumerate(transcript.segments)],
            }
        return to_json(fields), _JSON


class TranslationBody(TranscriptionBody):
    VERB = "translate"
    CHUNK_OBJECT = "translation.chunk"


class TextEvents:
    """Writes a streamed transcript as OpenAI does."""

    def piece(self, text: str, so_far: Transcript) -> bytes:
        return event({"type": "transcript.text.delta", "delta": text})

    def end(self, transcript: Transcript) -> bytes:
        return event({"type": "transcript.text.done", "text": transcript.text}) + _DONE


@dataclass(frozen=True, slots=True)
class ChunkEvents:
    """Writes a streamed transcript as vLLM does, in chunks like those of a chat."""

    head: dict[str, Any]
    final_usage: bool
    running_usage: bool

    def piece(self, text: str, so_far: Transcript, **ending: Any) -> bytes:
        choices = [{"delta": {"content": text}, **ending}]
        usage = _usage(so_far) if self.running_usage else {}
        return event({**self.head, "choices": choices, **usage})

    def end(self, transcript: Transcript) -> bytes:
        finish = "length" if transcript.is_cut else "stop"
        events = self.piece("", transcript, finish_reason=finish, stop_reason=None)
        if self.final_usage:
            events += event({**self.head, "choices": [], **_usage(transcript)})
        return events + _DONE


def _usage(transcript: Transcript) -> dict[str, Any]:
    read, written = transcript.prompt_tokens, transcript.completion_tokens
    counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"usage": counts}


def _subtitles(transcript: Transcript, *, is_vtt: bool) -> str:
    def timestamp(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        text = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return text if is_vtt else text.replace(".", ",")

    cues = ["WEBVTT\n\n"] if is_vtt else []
    for number, segment in enumerate(transcript.segments, start=1):
        text = " ".join(segment.text.split())  # A blank line would end the cue.
        times = f"{timestamp(segment.start)} --> {timestamp(segment.end)}"
        cues.append(
            f"{times}\n{html.escape(text, quote=False)}\n\n"
            if is_vtt
            else f"{number}\n{times}\n{text}\n\n"
        )
    return "".join(cues)
