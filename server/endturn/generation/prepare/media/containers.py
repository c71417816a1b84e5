"""Open a caller's sound or video file with FFmpeg, which may then read nothing else."""

import io
from collections.abc import Iterator
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream

from endturn.core.concurrency import stop_if_abandoned

MAX_FRAME_PIXELS = 8192 * 4352
"""The largest frame of any level of H.264 or HEVC. No decoder may allocate a larger one."""

# Only these formats are read. A playlist would make FFmpeg open other files and URLs.
_FORMATS = (
    "wav,w64,mp3,flac,ogg,mov,matroska,aac,ac3,eac3,aiff,mpeg,mpegts,caf,amr,au,asf,avi,flv,wv"
)
_MAX_READ_ERRORS = 100


def open_container(file: bytes) -> InputContainer:
    options = {
        "format_whitelist": _FORMATS,
        "protocol_whitelist": "none",
        "max_pixels": str(MAX_FRAME_PIXELS),  # FFmpeg decodes a few frames as it opens a file.
    }
    try:
        return av.open(io.BytesIO(file), "r", options=options)
    except UnicodeDecodeError:
        # Before version 19, PyAV refuses a tag that is not UTF-8. Later ones lack this argument.
        return av.open(io.BytesIO(file), "r", options=options, metadata_errors="ignore")


def packets(container: InputContainer, track: Stream) -> Iterator["av.Packet[Any]"]:
    """Yield a track's packets, going on past those that PyAV cannot read."""
    errors = 0
    while errors < _MAX_READ_ERRORS:
        try:
            for packet in container.demux(track):
                stop_if_abandoned()
                errors = 0
                yield packet
        except av.FFmpegError:
            errors += 1
        else:
            return


def cause_of(error: Exception) -> str:
    """Return FFmpeg's words for an error, without its number."""
    return str(getattr(error, "strerror", error)).lower()
