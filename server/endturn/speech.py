"""A recording to be written down, and what was heard in it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True, slots=True)
class Speech:
    file: bytes
    task: Literal["transcribe", "translate"]
    language: str | None
    earlier_text: str
    temperature: float
    seed: int | None
    is_timed: bool
    """It is to come in phrases, each with its times."""


class Segment(NamedTuple):
    """The fields are OpenAI's. `seek` is its window's start, in hundredths of a second."""

    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(slots=True)
class Transcript:
    segments: list[Segment]
    language: str = ""
    duration: float = 0

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()
