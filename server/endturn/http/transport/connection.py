"""A client's connection, with the timeouts that uvicorn lacks and a callback for its loss."""

import asyncio
import fcntl
import socket
import sys
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from endturn.http.settings import Limits

_MAX_HEADER_BYTES = 2**16
# A body that comes more slowly than this, over a whole timeout, is only holding a connection.
_MIN_BODY_BYTES_PER_SECOND = 256
_OFFER_UPGRADE = (b"connection", b"proxy-connection")


class _HeldHead:
    """Stands in for one reply's transport, and keeps its head until its body is written."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._write, self.close = transport.write, transport.close
        self._head = b""

    def write(self, data: bytes) -> None:
        if self._head:
            self._write(self._head + data)
        else:
            self._head = data


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, extended to drop clients that send or read too slowly."""

    def __init__(self, limits: Callable[[], Limits], **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._limits = limits
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._header_bytes: int | None = None
        self._body_bytes_due = 0.0
        self._on_lost: Callable[[], None] | None = None
        self._upgrade_head: bytes | None = None
        self._streamed = 0

    def when_lost(self, callback: Callable[[], None]) -> None:
        """Call back if the client leaves after its body was read. ASGI's way would cost a task."""
        self._on_lost = callback
        if self.transport.is_closing():
            callback()
        else:
            # A large body pauses reading, and only a read sees the close.
            self.flow.resume_reading()

    def write(self, data: bytes) -> None:
        """Write a stream's bytes even if the transport is full, where uvicorn would wait."""
        if not self.transport.is_closing():
            self._streamed += len(data)
            self.transport.write(data)

    def hold_head(self) -> None:
        """Send the reply's head with its body, to save a system call. The body must be whole."""
        if not self.pipeline:  # Otherwise `cycle` belongs to a later request.
            self.cycle.transport = _HeldHead(self.transport)  # type: ignore[assignment]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_within(self._limits().header_timeout)
        # The kernel buffers megabytes for a client that never reads, before we could notice.
        with suppress(AttributeError, OSError):  # Only Linux has the option.
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP,
                socket.TCP_USER_TIMEOUT,
                int(self._limits().write_timeout * 1000),
            )

    def connection_lost(self, exc: Exception | None) -> None:
        self._expect_within(None)
        self._stop_write_timer()
        super().connection_lost(exc)
        if self._on_lost:
            self._on_lost()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._parse(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MAX_HEADER_BYTES:
                self.send_400_response(f"The headers are over {_MAX_HEADER_BYTES} bytes.")
        elif self._read_timer is None and self.cycle and self.cycle.response_complete:
            # Stray bytes have just cancelled uvicorn's timer for an idle connection.
            self._expect_within(self._limits().header_timeout)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["endturn.connection"] = self  # type: ignore[typeddict-unknown-key]
        self._header_bytes = 0
        self._expect_within(self._limits().header_timeout)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT":
            self._upgrade_head = self._head_without_upgrade()
            return
        self._header_bytes = None
        self._expect_more_body()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._body_bytes_due -= len(body)
        # Once a request has been refused, the rest of its body earns it no more time.
        if self._body_bytes_due <= 0 and not self.cycle.response_complete:
            self._expect_more_body()
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._upgrade_head is None:
            self._expect_within(None)
            super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(None)

    def resume_writing(self) -> None:
        self._stop_write_timer()
        super().resume_writing()

    def _parse(self, data: bytes) -> None:
        """Feed the parser, and decline any offer to upgrade the protocol.

        The parser skips the body of a request that offers an upgrade, so that request is parsed
        again without the offer.
        """
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as stop:
                head, self._upgrade_head = self._upgrade_head, None
                data = head + data[stop.args[0] :] if head else b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
                return

    def _head_without_upgrade(self) -> bytes:
        """Rebuild the head without `Connection`. `Upgrade` stays for the route to see."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % pair for pair in self.headers if pair[0] not in _OFFER_UPGRADE]
        if not self.parser.should_keep_alive():
            lines.append(b"connection: close")
        return b"\r\n".join((*lines, b"", b""))

    def _expect_more_body(self) -> None:
        self._body_bytes_due = self._limits().body_timeout * _MIN_BODY_BYTES_PER_SECOND
        self._expect_within(self._limits().body_timeout)

    def _expect_within(self, seconds: float | None) -> None:
        if self._read_timer:
            self._read_timer.cancel()
        self._read_timer = self.loop.call_later(seconds, self.transport.abort) if seconds else None

    def _watch_reader(self, before: int | None) -> None:
        """Drop a client that has read nothing for a whole timeout."""
        delivered = self._streamed - self.transport.get_write_buffer_size() - self._in_kernel()
        if before is not None and delivered <= before:
            self.transport.abort()
        else:
            timeout = self._limits().write_timeout
            self._write_timer = self.loop.call_later(timeout, self._watch_reader, delivered)

    def _in_kernel(self) -> int:
        """Return the bytes that wait in the kernel's send buffer.

        They must be counted, because the kernel takes more from us only after a third of its
        megabytes have been read.
        """
        with suppress(OSError, ValueError):  # Only Linux reports this for a socket.
            descriptor = self.transport.get_extra_info("socket").fileno()
            queued = fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4))
            return int.from_bytes(queued, sys.byteorder)
        return 0

    def _stop_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
