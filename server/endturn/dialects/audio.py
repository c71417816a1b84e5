"""The request and the reply formats of `/v1/audio/transcriptions` and `/translations`."""

import html
import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import to_json

from endturn.core.objections import Objections
from endturn.core.params import Listed
from endturn.core.request import Speech, Transcript
from endturn.dialects.base import Body
from endturn.dialects.unknown_fields import UnsupportedField, ignorable

_SAMPLING = "speech supports only temperature and seed for sampling."
_SPEAKERS = "speaker identification is not supported."
_USAGE = "a streamed transcript has no usage."
_JSON, _TEXT = "application/json", "text/plain; charset=utf-8"


class TranscriptionBody(Body):
    """A transcription request. It is sent as a form, so its values arrive as text."""

    TASK = "transcribe"
    VERB: ClassVar[Literal["transcribe", "translate"]] = "transcribe"
    HINTS = frozenset({"user"})
    UNSUPPORTED: ClassVar[Mapping[str, UnsupportedField]] = {
        **dict.fromkeys(("top_p", "n", "repetition_penalty"), UnsupportedField(_SAMPLING, 1)),
        **dict.fromkeys(("top_k", "min_p", "frequency_penalty"), UnsupportedField(_SAMPLING, 0)),
        **dict.fromkeys(("presence_penalty", "use_beam_search"), UnsupportedField(_SAMPLING, 0)),
        **dict.fromkeys(
            ("known_speaker_names", "known_speaker_references"), UnsupportedField(_SPEAKERS)
        ),
        "chunking_strategy": ignorable("a recording is always split at its pauses.", "auto"),
        "hotwords": UnsupportedField("put these words in 'prompt' instead."),
        "ignore_eos": UnsupportedField("a transcript always ends at the model's end token.", 0),
        "include": UnsupportedField("use verbose_json, which has each segment's avg_logprob."),
        "include_stop_str_in_output": ignorable("a transcript has no stop strings.", 0),
        "length_penalty": ignorable("it applies only to beam search.", 1),
        "max_completion_tokens": UnsupportedField("the whole recording is always transcribed."),
        "stream_continuous_usage_stats": ignorable(_USAGE, 0),
        "stream_include_usage": ignorable(_USAGE, 0),
        "to_language": UnsupportedField("translations are always into English.", "en"),
        "transcript_mode": UnsupportedField("Whisper has no modes. Set a style with 'prompt'."),
        "vllm_xargs": ignorable("the operator's logits processors get no arguments from speech."),
    }

    file: bytes
    language: str = ""
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=2)
    seed: int | None = Field(None, ge=0, lt=2**63)
    stream: bool = False
    timestamp_granularities: Annotated[list[Literal["segment", "word"]], Listed] = []  # noqa: RUF012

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
        return Speech(
            self.file, self.VERB, self.language, self.prompt, self.temperature, self.seed, is_timed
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
