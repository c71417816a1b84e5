"""The fields of a transcription or a translation, and the forms of its reply."""

import html
import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import to_json

from endturn.core.objections import Objections
from endturn.core.params.types import Listed
from endturn.core.request import Speech, Transcript
from endturn.dialects.base import Body
from endturn.dialects.unknown_fields import UnsupportedField, ignorable

_SAMPLING = "speech is sampled by temperature and seed alone."
_SPEAKERS = "speakers are not told apart."
_USAGE = "only a reply that is not streamed has usage."
_JSON, _TEXT = "application/json", "text/plain; charset=utf-8"


class TranscriptionBody(Body):
    """It comes as a form, in which every value is text."""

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
        "chunking_strategy": ignorable("a recording is cut at its pauses.", "auto"),
        "hotwords": UnsupportedField("put them in prompt."),
        "ignore_eos": UnsupportedField("a transcript ends where the model ends it.", 0),
        "include": UnsupportedField("verbose_json has each segment's avg_logprob."),
        "include_stop_str_in_output": ignorable("a transcript has no stop strings.", 0),
        "length_penalty": ignorable("it acts only in a beam search.", 1),
        "max_completion_tokens": UnsupportedField("the whole recording is written down."),
        "stream_continuous_usage_stats": ignorable(_USAGE, 0),
        "stream_include_usage": ignorable(_USAGE, 0),
        "to_language": UnsupportedField("translations are into English.", "en"),
        "transcript_mode": UnsupportedField(
            "Whisper has one style of transcript. Steer it with prompt."
        ),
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
            objections.reject_unless_warn(
                "timestamp_granularities", "segments have times, and words not."
            )
        elif self.timestamp_granularities and not is_timed:
            reason = "it needs the response_format verbose_json."
            objections.reject_unless_warn("timestamp_granularities", reason)
        if self.stream and is_timed:
            objections.reject_unless_warn("stream", "it needs the response_format json or text.")
        return Speech(
            self.file, self.VERB, self.language, self.prompt, self.temperature, self.seed, is_timed
        )

    def reply(self, transcript: Transcript) -> tuple[bytes, str]:
        """The content and its media type."""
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
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        text = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return text if is_vtt else text.replace(".", ",")

    cues = ["WEBVTT\n\n"] if is_vtt else []
    for number, segment in enumerate(transcript.segments, start=1):
        text = " ".join(segment.text.split())  # A blank line would end the cue.
        times = f"{clock(segment.start)} --> {clock(segment.end)}"
        cues.append(
            f"{times}\n{html.escape(text, quote=False)}\n\n"
            if is_vtt
            else f"{number}\n{times}\n{text}\n\n"
        )
    return "".join(cues)
