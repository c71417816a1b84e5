"""An OpenTelemetry collector on loopback, which decodes the spans that it is sent."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.support.server import wait_until

PARENT = "3c" * 8
OVER_HTTP = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "20"}


def traceparent(trace_id, flags="01"):
    return {"traceparent": f"00-{trace_id}-{PARENT}-{flags}"}


class Collector(service.TraceServiceServicer):
    """Takes OTLP over HTTP at `url`, and over gRPC at `grpc_address`."""

    def __init__(self):
        self.spans, self.headers, self.raw = [], {}, b""
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.collector = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1/traces"
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_address = f"127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        self._grpc.start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(None)

    def Export(self, request, context):
        self.keep(request, dict(context.invocation_metadata()))
        return messages.ExportTraceServiceResponse()

    def keep(self, request, headers):
        self.headers = headers
        self.raw += request.SerializeToString()
        self.spans += [
            SimpleNamespace(
                name=span.name,
                trace_id=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                has_failed=span.status.code == span.status.STATUS_CODE_ERROR,
                attributes=_decoded(span.attributes),
                resource=_decoded(group.resource.attributes),
            )
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]

    def in_trace(self, trace_id):
        return [span for span in self.spans if span.trace_id == trace_id]

    def only_span(self, trace_id):
        [span] = wait_until(lambda: self.in_trace(trace_id), "the span arrives")
        return span


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        request = messages.ExportTraceServiceRequest.FromString(body)
        self.server.collector.keep(request, self.headers)
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def _decoded(attributes):
    return {each.key: _value(each.value) for each in attributes}


def _value(value):
    content = getattr(value, kind := value.WhichOneof("value"))
    return [_value(item) for item in content.values] if kind == "array_value" else content
