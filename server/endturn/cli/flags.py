"""The flags of `serve`. None has a default here, so that other sources can fill the gaps."""

import argparse
from dataclasses import fields

from endturn.api.settings import Limits, Settings
from endturn.cli import values
from endturn.launch.options import ENGINES, ModelOptions

_LIMITS = {
    "max_concurrent_requests": "sequences admitted at once; the excess gets a 429",
    "max_sequences_per_request": "prompts times choices in one request",
    "max_body_bytes": "size of one request body",
    "max_body_bytes_in_flight": "size of all the bodies being read and prepared",
    "max_json_depth": "nesting of a body",
    "max_json_values": "commas and opening brackets in a body",
    "max_messages": "messages in one request",
    "max_stop_strings": "stop strings in one request",
    "max_schema_bytes": "size of one schema, grammar or tool",
    "max_images": "images in one request",
    "max_image_bytes": "size of one image file",
    "max_image_pixels": "pixels in all of a request's images",
    "header_timeout": "to send a request's headers",
    "body_timeout": "to send a request's body",
    "write_timeout": "after which a client that reads nothing is dropped",
}
# Switches that `vllm serve` needs for what endturn always does.
_ALWAYS_ON = (
    "--enable-auto-tool-choice",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
)
_DEFAULTS = {f.name: f.default for kind in (Limits, Settings, ModelOptions) for f in fields(kind)}


def add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("checkpoint").add_argument
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--tokenizer", metavar="NAME", help="take the tokenizer from another checkpoint")
    add("--tokenizer-revision", metavar="REVISION")
    add("--tokenizer-mode", metavar="MODE", help="one of vLLM's, instead of the one detected")
    add("--download-dir", metavar="DIR", help="instead of the Hugging Face cache")
    add("--hf-token", metavar="TOKEN", help="for gated models (default: HF_TOKEN)")
    add("--chat-template", metavar="FILE", help="a Jinja file, its text, or chatml-tools")
    add(
        "--chat-template-content-format",
        choices=("auto", "string", "openai"),
        help="give the template a message's text as a string, or as a list of parts",
    )
    for verb, meaning in ("add", "also end turns"), ("remove", "do not end turns"):
        meaning += " at this token, given as its text or its id"
        add(f"--{verb}-stop-token", action="append", metavar="TOKEN", help=meaning)
    add("--tool-call-parser", metavar="NAME", help="instead of the format that is detected")
    add("--reasoning-parser", metavar="NAME", help="instead of the format that is detected")


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help=f"a Hub name, folder, .gguf or repo:quant {_default('model')}"
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file whose keys are these flags")
    add_checkpoint_flags(parser)
    _add_engine_flags(parser)
    _add_generation_flags(parser)
    _add_server_flags(parser)
    add = parser.add_argument_group("limits").add_argument
    for name, meaning in _LIMITS.items():
        is_time = name.endswith("_timeout")
        add(
            f"--{name.replace('_', '-')}",
            type=values.positive_seconds if is_time else values.size,
            metavar="SECONDS" if is_time else "N",
            help=f"{meaning} {_default(name)}",
        )
    for flag in _ALWAYS_ON:
        parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)


def _add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "engine", "vLLM's other engine flags, such as --tensor-parallel-size, pass through."
    ).add_argument
    add(
        "--engine",
        choices=ENGINES,
        help="auto: llamacpp for GGUF, vllm on a GPU, else transformers",
    )
    add("--dtype", choices=("auto", "half", "float16", "bfloat16", "float", "float32"))
    add("--max-model-len", type=values.context_size, metavar="N", help="the context length")
    add("--max-num-seqs", type=values.size, metavar="N", help="sequences in one batch")
    add("--kv-cache-memory-bytes", type=values.size, metavar="N", help="size of the KV cache")
    add("--lora-modules", nargs="+", action="extend", type=values.adapter, metavar="NAME=PATH")
    add("--llama-server", metavar="FILE", help="llama.cpp's program (default: found on PATH)")
    add("--base-url", metavar="URL", help="the upstream of the remote and anthropic engines")
    add("--upstream", metavar="openai|vllm|FILE", help="what a remote upstream is known to honour")
    add(
        "--upstream-timeout",
        type=values.positive_seconds,
        metavar="SECONDS",
        help=f"the longest silence of an upstream {_default('upstream_timeout')}",
    )
    add(
        "--upstream-retries",
        type=int,
        choices=range(11),
        metavar="N",
        help=_default("upstream_retries"),
    )
    add("--trust-remote-code", action=argparse.BooleanOptionalAction, help="run checkpoint code")


def _add_generation_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("generation").add_argument
    add(
        "--on-unsupported",
        choices=("error", "warn"),
        help="refuse what cannot take effect (the default), or name it in X-Endturn-Ignored",
    )
    add(
        "--sampling-defaults",
        "--override-generation-config",
        type=values.json_object,
        metavar="JSON",
        help="for what a request leaves unset, ahead of the checkpoint's",
    )
    add("--generation-config", metavar="auto|vllm|DIR", help="vllm drops the checkpoint's defaults")
    add(
        "--allowed-media-domains", nargs="+", action="extend", metavar="HOST", help="for image URLs"
    )
    add("--default-chat-template-kwargs", type=values.json_object, metavar="JSON")
    add(
        "--grammar-timeout",
        type=values.positive_seconds,
        metavar="SECONDS",
        help=f"to compile a schema or grammar {_default('grammar_timeout')}",
    )


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", help=_default("host"))
    add("--port", type=int, help=_default("port"))
    add("--served-model-name", nargs="+", action="extend", metavar="NAME")
    add("--api-key", nargs="+", action="extend", type=values.secret, metavar="KEY")
    add("--allowed-origins", nargs="+", action="extend", type=values.origins, metavar="ORIGIN")
    add(
        "--api-server-count",
        type=values.size,
        metavar="N",
        help="front-end processes on one vLLM engine (default: one per data-parallel rank)",
    )
    add(
        "--max-stream-delay-ms",
        type=values.milliseconds,
        metavar="MS",
        help=f"under load, gather text this long for one write {_default('max_stream_delay_ms')}",
    )
    add("--root-path", metavar="PATH", help="the prefix under which a proxy serves the API")
    for name in ("keyfile", "certfile", "ca-certs"):
        add(f"--ssl-{name}", metavar="FILE")
    add("--ssl-cert-reqs", type=int, choices=(0, 1, 2), help="2 requires a client certificate")
    add("--ssl-ciphers", metavar="LIST")
    add(
        "--stall-timeout",
        type=values.positive_seconds,
        metavar="SECONDS",
        help=f"exit when a busy engine makes no progress for this long {_default('stall_timeout')}",
    )
    add(
        "--shutdown-timeout",
        type=values.seconds,
        metavar="SECONDS",
        help=f"for open requests to finish after SIGTERM {_default('shutdown_timeout')}",
    )
    add(
        "--log-level",
        "--uvicorn-log-level",
        choices=("debug", "info", "warning", "error", "critical"),
        type=str.lower,
    )
    add("--disable-uvicorn-access-log", action="store_true", help="log no successful requests")


def _default(name: str) -> str:
    return f"(default: {_DEFAULTS[name]})"
