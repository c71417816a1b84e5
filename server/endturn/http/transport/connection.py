"""A client's connection: deadlines that uvicorn lacks, and word of its loss."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from endturn.http.settings import Limits

_MAX_HEADER_BYTES = 2**16


class Connection(HttpToolsProtocol):
    def __init__(self, limits: Limits, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._limits = limits
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._header_bytes: int | None = None
        self._on_lost: Callable[[], None] | None = None

    def when_lost(self, callback: Callable[[], None]) -> None:
        """For a request whose body has been read. ASGI's way to learn this takes a task."""
        self._on_lost = callback
        if self.transport.is_closing():
            callback()
        else:
            self.flow.resume_reading()  # A large body pauses it, and only a read meets the end.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_within(self._limits.header_timeout)
        # The kernel buffers megabytes for a client that never reads, before we could notice.
        with suppress(AttributeError, OSError):  # Only Linux has the option.
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(self._limits.write_timeout * 1000)
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._expect_within(None)
        self._stop_write_timer()
        super().connection_lost(exc)
        if self._on_lost:
            self._on_lost()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are over {_MAX_HEADER_BYTES} bytes.")
        elif self._read_timer is None and self.cycle and self.cycle.response_complete:
            # Stray bytes have just cancelled uvicorn's timer for an idle connection.
            self._expect_within(self._limits.header_timeout)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["endturn.connection"] = self  # type: ignore[typeddict-unknown-key]
        self._header_bytes = 0
        self._expect_within(self._limits.header_timeout)

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._expect_within(self._limits.body_timeout)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._expect_within(None)
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(None)

    def resume_writing(self) -> None:
        self._stop_write_timer()
        super().resume_writing()

    def _expect_within(self, seconds: float | None) -> None:
        if self._read_timer:
            self._read_timer.cancel()
        self._read_timer = self.loop.call_later(seconds, self.transport.abort) if seconds else None

    def _watch_reader(self, unsent_before: int | None) -> None:
        """Drop a client that has read nothing for a whole timeout."""
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:
            self.transport.abort()
        else:
            timeout = self._limits.write_timeout
            self._write_timer = self.loop.call_later(timeout, self._watch_reader, unsent)

    def _stop_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
