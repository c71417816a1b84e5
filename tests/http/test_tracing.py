"""Spans, the log line's queue time and trace id, and the log of prompts and answers."""

import base64
import json
import re
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from endturn.http.content_log import texts_in
from endturn.http.routes.table import AUDIO, DIALECTS, IN_BATCHES
from endturn.http.routes.vllm_table import BORROWED
from endturn.http.trace_context import read_trace_context
from endturn.http.tracing import OPERATIONS
from tests.support import models
from tests.support.collector import OVER_HTTP, PARENT, Collector, traceparent
from tests.support.server import ENDTURN, Server, endturn, free_port, wait_until
from tests.upstreams.upstream import HANG, MockUpstream, Status, answer, openai_stream, piece

KEY = "key-of-the-web-team"
SECRET = "A private remark"
CHAT = {"model": "chat", "messages": [{"role": "user", "content": SECRET}], "max_tokens": 3}
DIALECT_BODIES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": SECRET, "max_tokens": 3},
    "/v1/messages": CHAT,
    "/v1/responses": {"input": SECRET, "max_output_tokens": 16},
}


@pytest.fixture(scope="module")
def collector():
    with Collector() as it:
        yield it


@pytest.fixture(scope="module")
def upstream():
    with MockUpstream() as it:
        yield it
        it.shutdown()


@pytest.fixture(scope="module")
def traced(collector, upstream, tiny_checkpoint):
    """A generator that runs one sequence at a time, an embedder, and a model on an upstream."""
    far = {"model": "far", "engine": "remote", "base-url": upstream.url, "upstream-retries": 0}
    flags = [
        *("--served-model-name", "chat", "--max-num-seqs", 1, "--named-api-key", f"web={KEY}"),
        *("--also", json.dumps({"model": models.MINILM, "served-model-name": "embed"})),
        *("--also", json.dumps(far)),
        *("--otlp-traces-endpoint", collector.url.replace("//", "//me:SES%40ME@")),
        *("--enable-log-requests", "--enable-log-outputs", "--max-log-len", 100),
    ]
    env = OVER_HTTP | {"OTEL_EXPORTER_OTLP_HEADERS": "x-team=platform"}
    with Server(tiny_checkpoint, *flags, env=env) as server:
        server.headers["Authorization"] = server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


def remote(upstream, *flags, **options):
    flags = "--engine", "remote", "--base-url", upstream.url, *flags
    return Server("chat", *flags, engine="remote", **options)


def send(server, path, body, **headers):
    """Post in a new trace, whose id is also the request's."""
    trace_id = secrets.token_hex(16)
    headers = traceparent(trace_id) | {"x-request-id": trace_id} | headers
    return trace_id, server.http.post(path, json=body, headers=headers)


def lines_of(server, request_id):
    """Wait for the request's own line, which comes last, and return all of its lines."""

    def written():
        found = re.findall(rf'^{{.*"request_id":"{request_id}".*}}$', server.log, re.MULTILINE)
        lines = list(map(json.loads, found))
        return lines and "status" in lines[-1] and lines

    return wait_until(written, "the request is logged")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", DIALECT_BODIES)
def test_each_dialect_leaves_one_span_and_logs_its_texts(traced, collector, path, stream):
    body = DIALECT_BODIES[path] | {"model": "chat", "stream": stream, "temperature": 0.5}
    trace_id, reply = send(traced, path, body)
    span, (request, *deltas, output, line) = (
        collector.only_span(trace_id),
        lines_of(traced, trace_id),
    )
    operation = "text_completion" if path == "/v1/completions" else "chat"
    assert (span.name, span.parent, span.has_failed) == (f"{operation} chat", PARENT, False)
    expected = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "endturn",
        "gen_ai.request.model": "chat",
        "gen_ai.response.model": "chat",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.id": re.search(
            r'"id":"(resp_.*?)"' if "resp" in path else r'"id":"(.*?)"', reply.text
        )[1],
        "gen_ai.response.finish_reasons": line["finish_reasons"],
        "gen_ai.usage.input_tokens": line["prompt_tokens"],
        "gen_ai.usage.output_tokens": line["completion_tokens"],
        "gen_ai.usage.cache_read.input_tokens": line["cached_tokens"],
        "http.route": path,
        "http.response.status_code": 200,
        "endturn.key": "web",
    }
    assert {name: span.attributes.get(name) for name in expected} == expected
    assert ("gen_ai.response.time_to_first_chunk" in span.attributes) == stream
    names = "time_in_queue", "time_in_model_inference", "e2e"
    queue, inference, whole = (span.attributes[f"gen_ai.latency.{name}"] for name in names)
    assert 0 < queue < queue + inference < whole
    assert (line["trace_id"], line["queue_s"]) == (trace_id, round(queue, 4))
    assert SECRET in json.dumps(request["prompts"]) and request["params"]["temperature"] == 0.5
    assert "".join(delta["text"] for delta in deltas)[:100] == (output["text"] if stream else "")
    assert SECRET.encode() not in collector.raw and KEY.encode() not in collector.raw


def check_stop_string(server, collector):
    body = {"model": "chat", "prompt": "Hello", "max_tokens": 8, "temperature": 0}
    text = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    trace_id, _ = send(server, "/v1/completions", body | {"stop": text[:3], "n": 2})
    attributes = collector.only_span(trace_id).attributes
    assert attributes["gen_ai.response.finish_reasons"] == ["stop", "stop"]
    assert attributes["gen_ai.request.choice.count"] == 2
    assert attributes["gen_ai.latency.time_in_queue"] > 0


def test_a_request_that_a_stop_string_ends_leaves_one_span(traced, collector):
    check_stop_string(traced, collector)


def check_queue_time(server, sequences):
    """More sequences than the engine runs at once must wait for most of their request's time."""
    body = {"model": "chat", "prompt": "Hello", "max_tokens": 24, "ignore_eos": True}
    alone, crowd = (send(server, "/v1/completions", body | {"n": n})[0] for n in (1, sequences))
    alone, crowd = lines_of(server, alone)[-1], lines_of(server, crowd)[-1]
    assert alone["queue_s"] <= alone["first_token_s"]
    assert crowd["first_token_s"] < crowd["queue_s"] < crowd["duration_s"]


def test_the_log_says_how_long_a_request_was_in_the_queue(traced):
    check_queue_time(traced, 4)


def test_the_log_has_the_queue_time_and_the_trace_id_without_a_collector(server):
    trace_id, _ = send(server, "/v1/chat/completions", CHAT | {"model": server.model})
    [line] = lines_of(server, trace_id)
    assert line["trace_id"] == trace_id and 0 <= line["queue_s"] <= line["first_token_s"]
    assert SECRET not in server.log


def test_an_embedding_has_a_span_under_its_own_operation(traced, collector):
    trace_id, reply = send(traced, "/invocations", {"model": "embed", "input": [SECRET, "b"]})
    span, (request, line) = collector.only_span(trace_id), lines_of(traced, trace_id)
    assert span.name == "embeddings embed"
    assert span.attributes["gen_ai.response.model"] == "embed"
    assert span.attributes["gen_ai.usage.input_tokens"] == reply.json()["usage"]["prompt_tokens"]
    assert request["prompts"] == [SECRET, "b"] and "queue_s" in line


@pytest.mark.parametrize(
    ("fields", "headers"),
    [({"temperature": -1}, {}), ({"model": "absent"}, {}), ({}, {"Authorization": "Bearer no"})],
)
def test_a_refusal_leaves_a_span_with_its_code(traced, collector, fields, headers):
    trace_id, reply = send(traced, "/v1/chat/completions", CHAT | fields, **headers)
    span = collector.only_span(trace_id)
    assert span.has_failed and span.attributes["error.type"] == reply.json()["error"]["code"]
    assert span.attributes.get("gen_ai.request.model") == (
        None if headers else (CHAT | fields)["model"]
    )


def test_an_upstream_is_a_child_of_our_span_and_its_failure_is_ours(traced, collector, upstream):
    upstream.will(Status(500, SECRET))
    trace_id, _ = send(traced, "/v1/chat/completions", CHAT | {"model": "far"}, tracestate="a=1")
    span, sent = collector.only_span(trace_id), upstream.received[-1].headers
    assert (sent["traceparent"], sent["tracestate"]) == (f"00-{trace_id}-{span.id}-01", "a=1")
    assert span.attributes["error.type"] == "upstream_error"
    assert SECRET.encode() not in collector.raw


def test_a_client_that_leaves_has_a_span_and_its_answer_so_far_is_logged(
    traced, collector, upstream
):
    upstream.will([*answer("/chat/completions")[:2], HANG])
    trace_id = secrets.token_hex(16)
    headers = traceparent(trace_id) | {"x-request-id": trace_id}
    body = CHAT | {"model": "far", "stream": True}
    with traced.http.stream("POST", "/v1/chat/completions", json=body, headers=headers) as reply:
        next(line for line in reply.iter_lines() if '"content":"e"' in line)
    *_, output, line = lines_of(traced, trace_id)
    assert collector.only_span(trace_id).attributes["error.type"] == line["error"]
    assert output["text"] == "He" and "finish_reason" not in output


def test_a_background_response_has_a_span_of_its_whole_run(traced, collector):
    body = {"model": "far", "input": "Hi", "background": True}
    trace_id, reply = send(traced, "/v1/responses", body)
    attributes = collector.only_span(trace_id).attributes
    assert attributes["gen_ai.response.id"] == reply.json()["id"]
    assert attributes["gen_ai.usage.output_tokens"] == 3


def test_each_line_of_a_batch_has_a_span(traced, collector):
    line = {"method": "POST", "url": "/v1/chat/completions", "body": CHAT | {"model": "far"}}
    content = "\n".join(json.dumps(line | {"custom_id": name}) for name in "ab").encode()
    file = traced.http.post("/v1/files", files={"file": content}, data={"purpose": "batch"}).json()
    order = {"input_file_id": file["id"], "endpoint": line["url"], "completion_window": "24h"}
    assert collector.only_span(send(traced, "/v1/batches", order)[0]).name == "POST /v1/batches"

    def names():
        return [span.name for span in collector.spans if "endturn.batch" in span.attributes]

    wait_until(lambda: names() == ["chat far"] * 2, "both spans arrive")


def test_probes_and_traces_that_are_not_sampled_leave_no_span(traced, collector):
    quiet = secrets.token_hex(16)
    for path in "/health", "/ready", "/metrics":
        traced.http.get(path, headers=traceparent(quiet)).raise_for_status()
    request_id, _ = send(traced, "/v1/chat/completions", CHAT, **traceparent(quiet, "00"))
    collector.only_span(send(traced, "/v1/chat/completions", CHAT)[0])
    assert not collector.in_trace(quiet)
    assert lines_of(traced, request_id)[-1]["trace_id"] == quiet


def test_malformed_trace_headers_harm_nothing(traced, collector):
    request_id, reply = send(traced, "/v1/chat/completions", CHAT, traceparent=b"00-\xff-1")
    span = collector.only_span(lines_of(traced, request_id)[-1]["trace_id"])
    assert (reply.status_code, span.parent) == (200, "")
    for state in "not a state", b"a=\xff":
        body = CHAT | {"model": "far"}
        trace_id, reply = send(traced, "/v1/chat/completions", body, tracestate=state)
        assert (reply.status_code, collector.only_span(trace_id).parent) == (200, PARENT)
    assert "not a state" not in traced.log


def test_the_collector_gets_the_headers_and_the_login_which_is_not_logged(traced, collector):
    span = collector.only_span(send(traced, "/v1/chat/completions", CHAT)[0])
    assert span.resource["service.name"] == "endturn"
    assert collector.headers["authorization"] == f"Basic {base64.b64encode(b'me:SES@ME').decode()}"
    assert collector.headers["x-team"] == "platform"
    assert not re.search("SES(@|%40)ME", traced.log)


def test_logged_text_is_cut_and_can_forge_no_line_and_has_no_media(traced, upstream):
    forged = '"}\n{"request_id":"forged"}\r\u2028\x1b[2J' + "x" * 200
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,UElYRUxT"}}
    messages = [{"role": "user", "content": content} for content in ([image], forged, "dropped")]
    refused, _ = send(traced, "/v1/chat/completions", {"model": "chat", "messages": messages})
    [prompt] = lines_of(traced, refused)[0]["prompts"]
    assert [message["content"] for message in prompt["messages"]] == ["<image>", forged[:93]]
    upstream.will(openai_stream(piece(content=forged), piece("stop")))
    answered, _ = send(traced, "/v1/chat/completions", CHAT | {"model": "far"})
    assert lines_of(traced, answered)[1]["text"] == forged[:100]
    assert not re.search('UElYRUxT|"forged"|\u2028|\x1b', traced.log)


def test_only_the_texts_of_a_borrowed_body_are_logged():
    parts = [{"text": "b"}, {"image_url": {"url": "UElY"}}, {"input_audio": {"data": "UElY"}}]
    body = {"query": "a", "documents": [{"content": parts}, "data:,UElY", [1]], "cache_salt": "s"}
    assert list(texts_in(body)) == ["a", "b", "<media>", [1]]


def test_spans_go_over_grpc_by_default_and_are_flushed_at_shutdown(collector, upstream):
    flags = "--otlp-traces-endpoint", f"grpc://{collector.grpc_address}", "--enable-log-outputs"
    env = {"OTEL_BSP_SCHEDULE_DELAY": "600000", "OTEL_SERVICE_NAME": "team"}
    with remote(upstream, *flags, "--no-enable-log-deltas", command=(ENDTURN,), env=env) as server:
        trace_id, _ = send(server, "/v1/chat/completions", CHAT | {"stream": True})
        assert [line.get("text") for line in lines_of(server, trace_id)] == ["Hello", None]
        assert not collector.in_trace(trace_id)
    [span] = collector.in_trace(trace_id)
    assert span.resource["service.name"] == "team"


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
@pytest.mark.parametrize("hangs", [False, True])
def test_a_dead_collector_holds_up_nothing_and_is_logged_briefly(upstream, protocol, hangs):
    env = {
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
        "OTEL_EXPORTER_OTLP_HEADERS": "SESAME",
        "OTEL_BSP_SCHEDULE_DELAY": "1",
        "OTEL_BSP_MAX_QUEUE_SIZE": "2",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1",
    }
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if hangs else free_port()
        flags = "--otlp-traces-endpoint", f"http://me:SESAME@127.0.0.1:{port}/?token=SESAME"
        with remote(upstream, *flags, command=(ENDTURN,), env=env) as server:
            with ThreadPoolExecutor(4) as pool:
                assert {r.status_code for r in pool.map(server.post_chat, [None] * 40)} == {200}
            server.process.terminate()
            assert server.process.wait(timeout=25) == 0
            assert 1 <= server.log.count("Tracing: ") <= 5 and "SESAME" not in server.log


@pytest.mark.slow
def test_with_the_sdk_disabled_nothing_of_it_is_imported(upstream, collector):
    env = {"OTEL_SDK_DISABLED": "true", "PYTHONPROFILEIMPORTTIME": "1"}
    with remote(upstream, "--otlp-traces-endpoint", collector.url, env=env) as server:
        trace_id, _ = send(server, "/v1/chat/completions", CHAT)
        assert upstream.received[-1].headers["traceparent"] == traceparent(trace_id)["traceparent"]
        assert "endturn.http.state" in server.log and "opentelemetry.sdk" not in server.log


def test_an_unknown_protocol_is_refused_before_a_model_loads():
    env = {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}
    done = endturn("serve", "./absent", "--otlp-traces-endpoint", "127.0.0.1:1", env=env)
    assert done.returncode == 2 and "must be grpc or http/protobuf" in done.stderr


@pytest.mark.slow
def test_on_vllm_each_front_end_makes_the_only_span_of_its_requests(collector, tiny_checkpoint):
    flags = "--otlp-traces-endpoint", collector.url, "--api-server-count", 2, "--disable-log-stats"
    flags += "--max-num-seqs", 1, "--max-model-len", 256, "--served-model-name", "chat"
    with Server(tiny_checkpoint, *flags, engine="vllm", env=OVER_HTTP) as server:
        server.http.headers["connection"] = "close"
        check_stop_string(server, collector)
        check_queue_time(server, 4)
        traces = [send(server, "/v1/chat/completions", CHAT)[0] for _ in range(12)]
    assert [len(collector.in_trace(each)) for each in traces] == [1] * 12


@pytest.mark.slow
def test_vllms_own_spans_are_children_of_ours_when_asked_for(collector, tiny_checkpoint):
    flags = "--otlp-traces-endpoint", collector.url.replace("//", "//me:SESAME@")
    flags += "--collect-detailed-traces", "all", "--served-model-name", "chat"
    flags += "--max-model-len", 256
    env = OVER_HTTP | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
    with Server(tiny_checkpoint, *flags, engine="vllm", env=env) as server:
        trace_id, _ = send(server, "/v1/chat/completions", CHAT)
        wait_until(lambda: len(collector.in_trace(trace_id)) > 1, "both spans arrive")
        by_parent = {span.parent: span for span in collector.in_trace(trace_id)}
        assert by_parent[by_parent[PARENT].id].name == "llm_request"
        assert "SESAME" not in server.log


def test_every_route_that_runs_a_model_has_an_operation():
    borrowed = [route.path for route in BORROWED if route.task]
    assert OPERATIONS.keys() == {*DIALECTS, *IN_BATCHES, *AUDIO, *borrowed}


@settings(max_examples=300)
@given(
    st.sampled_from(["00", "01", "ff", "0"]),
    st.sampled_from(["1a" * 16, "0" * 32, "1A" * 16, "1a" * 17]),
    st.sampled_from([PARENT, "0" * 16, "3c"]),
    st.sampled_from(["00", "01", "1", "01-later", "01x"]),
)
def test_a_traceparent_is_read_as_the_sdk_reads_it(version, trace_id, parent, flags):
    header = f"{version}-{trace_id}-{parent}-{flags}"
    extracted = TraceContextTextMapPropagator().extract({"traceparent": header})
    ours = read_trace_context({b"traceparent": header.encode()})
    theirs = trace.get_current_span(extracted).get_span_context()
    assert (int(ours.trace_id, 16) if ours else 0) == theirs.trace_id
