"""Read W3C Trace Context headers, and the settings of tracing. This needs no OpenTelemetry."""

import os
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import NamedTuple

from endturn.core.errors import SetupError, shorten

# Version ff and ids of zeros are invalid, and only a version after 00 may add fields.
_TRACEPARENT = re.compile(
    rb"(?:(00)|(?!00|ff)[0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})"
    rb"(?(1)|(?:-.*)?)"
)
_TRACESTATE = re.compile(rb"[ -~]{1,512}")
_ENDPOINT = re.compile(r"(\w+://)?(?:(.*)@)?([^?]*)(.*)", re.DOTALL)
_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}


class TraceContext(NamedTuple):
    """A span's place in its trace, in hexadecimal."""

    trace_id: str
    span_id: str
    flags: str
    state: str = ""

    @property
    def headers(self) -> dict[str, str]:
        """The headers that make this span the parent of another server's."""
        parent = {"traceparent": f"00-{self.trace_id}-{self.span_id}-{self.flags}"}
        return parent | {"tracestate": self.state} if self.state else parent


def read_trace_context(headers: Mapping[bytes, bytes]) -> TraceContext | None:
    """Return the caller's span. As the standard says, a malformed header counts as absent."""
    if not (found := _TRACEPARENT.fullmatch(headers.get(b"traceparent", b"").strip())):
        return None
    state = headers.get(b"tracestate", b"").strip()
    state = state if _TRACESTATE.fullmatch(state) else b""
    return TraceContext(found[2].decode(), found[3].decode(), found[4].decode(), state.decode())


class Endpoint(NamedTuple):
    """A collector's URL, split so that the parts that may be secret can be left out."""

    address: str
    login: str
    query: str

    @classmethod
    def parse(cls, url: str) -> "Endpoint":
        """Split the URL. gRPC also takes one with no scheme, which `urlsplit` misreads."""
        parts = _ENDPOINT.fullmatch(url)
        assert parts
        scheme, login, rest, query = parts.groups("")
        return cls(scheme + rest, login, query)


def otlp_variable(name: str) -> str:
    """Return the value of an exporter's variable. The one for traces outranks the general one."""
    prefixes = "OTEL_EXPORTER_OTLP_TRACES_", "OTEL_EXPORTER_OTLP_"
    return next(filter(None, (os.environ.get(each + name, "").strip() for each in prefixes)), "")


def tracing_protocol(endpoint: str | None) -> str | None:
    """Return the protocol for spans, or None if tracing is off. Refuse what cannot work."""
    if not endpoint or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    protocol = otlp_variable("PROTOCOL") or "grpc"
    if protocol not in _EXPORTERS:
        reason = f"must be grpc or http/protobuf, not '{shorten(protocol)}'"
        raise SetupError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL {reason}.")
    if protocol != "grpc" and not endpoint.startswith(("http://", "https://")):
        raise SetupError(f"--otlp-traces-endpoint: {protocol} needs an http:// or https:// URL.")
    try:
        exporter = find_spec(f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}")
    except ModuleNotFoundError:
        exporter = None
    if exporter is None:
        raise SetupError("--otlp-traces-endpoint needs OpenTelemetry: pip install 'endturn[otel]'.")
    return protocol
