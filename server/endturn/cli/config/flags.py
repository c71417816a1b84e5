"""The flags of `serve`. None has a default here, so that other sources can fill the gaps."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from endturn.cli.config import values, vllm_flags
from endturn.core.errors import UnknownFlagError
from endturn.http.settings import KEEP_ALIVE_SECONDS, Limits, ServerSettings
from endturn.launch.options import ENGINES, ModelOptions, flag_of

_LIMITS = {
    "max_concurrent_requests": "sequences admitted at once; the excess gets a 429",
    "max_sequences_per_request": "prompts times choices in one request",
    "max_inputs_per_request": "texts to embed or documents to score in one request",
    "max_logprobs_per_request": "choices times tokens times logprobs a token, in one request",
    "max_body_bytes": "size of one request body",
    "max_body_bytes_in_flight": "size of all the bodies being read and prepared",
    "max_file_bytes": "size of one file sent to /v1/files",
    "max_json_depth": "nesting of a body",
    "max_json_values": "commas and opening brackets in a body",
    "max_messages": "messages in one request",
    "max_stop_strings": "stop strings in one request",
    "max_schema_bytes": "size of one schema, grammar or tool",
    "max_tool_grammar_bytes": "size of all the enforced tools' schemas, once expanded",
    "max_images": "images in one request",
    "max_image_bytes": "size of one image file",
    "max_image_pixels": "pixels in all of a request's images",
    "header_timeout": "to send a request's headers",
    "body_timeout": "after which a body that stalls or trickles is dropped",
    "write_timeout": "after which a client that reads nothing is dropped",
}
_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")
DEFAULTS: dict[str, Any] = {
    field.name: field.default
    for kind in (Limits, ServerSettings, ModelOptions)
    for field in fields(kind)
}


class Switch(argparse.Action):
    """As in vLLM, --enable-x is undone by --no-enable-x or by --disable-x, and the other way."""

    def __init__(self, option_strings: Sequence[str], dest: str, **options: Any) -> None:
        [flag] = option_strings
        opposites = [f"--no-{flag[2:]}"]
        for one, other in ("--enable-", "--disable-"), ("--disable-", "--enable-"):
            opposites += [flag.replace(one, other)] if flag.startswith(one) else []
        super().__init__([flag, *opposites], dest, nargs=0, **options)

    def __call__(self, _: Any, namespace: Any, __: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, option_string == self.option_strings[0])


class Devices(argparse._AppendAction):
    """`0,1`, `0 1` and a config's list all give one list."""

    def __call__(self, _: Any, namespace: Any, groups: Any, __: str | None = None) -> None:
        numbers = [*getattr(namespace, self.dest, ()), *(n for group in groups for n in group)]
        setattr(namespace, self.dest, list(dict.fromkeys(numbers)))


def pick(given: Mapping[str, Any], kind: type) -> dict[str, Any]:
    """The settings that are fields of this dataclass."""
    return {field.name: given[field.name] for field in fields(kind) if field.name in given}


@contextmanager
def suggesting_flags_of(parser: argparse.ArgumentParser) -> Iterator[None]:
    """An engine that refuses a flag knows only its own."""
    try:
        yield
    except UnknownFlagError as error:
        error.known += parser._option_string_actions
        raise


def vllm_spellings(parser: argparse.ArgumentParser) -> set[str]:
    """The flags of our parser that `vllm serve` has too."""
    spellings = {*vllm_flags.HONOURED, *vllm_flags.RULES}
    switches = [parser._option_string_actions[flag] for flag in spellings]
    return spellings.union(*(switch.option_strings for switch in switches if switch.nargs == 0))


def add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("checkpoint").add_argument
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--tokenizer", metavar="NAME", help="take the tokenizer from another checkpoint")
    add("--tokenizer-revision", metavar="REVISION")
    add("--tokenizer-mode", metavar="MODE", help="one of vLLM's, instead of the one detected")
    add("--download-dir", metavar="DIR", help="instead of the Hugging Face cache")
    add("--hf-token", nargs="?", metavar="TOKEN", help="for gated models (default: HF_TOKEN)")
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
    parser.add_argument(
        "--also",
        action="append",
        type=values.model_entry,
        metavar="MODEL",
        help='serve this too: a name, or JSON such as {"model": "org/name", "dtype": "half"}',
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file whose keys are these flags")
    parser.add_argument(
        "--dry-run", action="store_true", help="check the settings, print them and exit"
    )
    add_checkpoint_flags(parser)
    _add_engine_flags(parser)
    _add_generation_flags(parser)
    _add_task_flags(parser)
    _add_server_flags(parser)
    _add_store_flags(parser)
    _add_access_flags(parser)
    _add_log_flags(parser)
    add = parser.add_argument_group("limits").add_argument
    for name, meaning in _LIMITS.items():
        is_time = name.endswith("_timeout")
        add(
            flag_of(name),
            type=values.positive_seconds if is_time else values.size,
            metavar="SECONDS" if is_time else "N",
            help=f"{meaning} {_default(name)}",
        )
    for flag in vllm_flags.SWITCHES:
        parser.add_argument(flag, action=Switch, help=argparse.SUPPRESS)
    for flag in vllm_flags.VALUES:
        kind = values.json_object if flag in vllm_flags.JSON_VALUES else str
        parser.add_argument(flag, type=kind, help=argparse.SUPPRESS)


def _add_engine_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "engine", "vLLM's other engine flags, such as --tensor-parallel-size, pass through."
    ).add_argument
    add(
        "--engine",
        choices=ENGINES,
        help="auto: llamacpp for GGUF, vllm on a GPU, else transformers",
    )
    add("--devices", nargs="+", action=Devices, type=values.devices, metavar="N", help="its GPUs")
    add("--dtype", choices=("auto", "half", "float16", "bfloat16", "float", "float32"))
    add("--max-model-len", type=values.context_size, metavar="N", help="the context length")
    add("--max-num-seqs", type=values.size, metavar="N", help="sequences in one batch")
    add("--kv-cache-memory-bytes", type=values.size, metavar="N", help="size of the KV cache")
    add("--lora-modules", nargs="+", action="extend", type=values.adapter, metavar="NAME=PATH")
    add("--runtime-lora-dir", metavar="DIR", help="let callers load and unload the adapters in it")
    add("--max-runtime-loras", type=values.size, metavar="N", help=_default("max_runtime_loras"))
    add("--reasoning-parser-plugin", metavar="FILE", help="registers a parser with vLLM")
    add("--headless", action="store_true", help="run vLLM's engine for another machine's server")
    add("--llama-server", metavar="FILE", help="llama.cpp's program (default: found on PATH)")
    add("--base-url", metavar="URL", help="the upstream of the remote and anthropic engines")
    add("--upstream", metavar="openai|vllm|FILE", help="what a remote upstream is known to honour")
    add("--upstream-key-env", metavar="NAME|none", help="the variable with the upstream's key")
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
        choices=("auto", "error", "warn"),
        help="what cannot take effect is refused (error), named in X-Endturn-Ignored (warn), "
        "or refused only if it would change the answer (auto, the default)",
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
    add(
        "--max-grammar-ms-per-token",
        type=values.size,
        metavar="MS",
        help="that a grammar may take on average (default: 1 per 5,000 of vocabulary, at least 10)",
    )
    for kind, what in ("token", "the ids of prompts' pieces"), ("image", "decoded images"):
        add(
            f"--{kind}-cache-bytes",
            type=values.size_or_zero,
            metavar="SIZE",
            help=f"for {what}, which later turns bring again {_default(f'{kind}_cache_bytes')}",
        )


def _add_task_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("embeddings, scores and speech").add_argument
    add(
        "--truncate-prompt-tokens",
        type=values.context_size,
        metavar="N",
        help="cut a longer input to this, or with -1 to the context, instead of refusing it",
    )
    add("--matryoshka", action=Switch, help="allow `dimensions`, though the checkpoint does not")
    add(
        "--max-audio-seconds",
        type=values.duration,
        metavar="TIME",
        help=f"the longest recording {_default('max_audio_seconds')}",
    )


def _add_server_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("server").add_argument
    add("--host", help=_default("host"))
    add("--default-host", metavar="HOST", help="for an image to set: any --host outranks it")
    add("--port", type=values.port, help=_default("port"))
    add("--uds", metavar="PATH", help="a Unix socket, instead of the host and port")
    add(
        "--served-model-name",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="names to answer to, or patterns such as 'claude-*'",
    )
    add(
        "--api-server-count",
        "-asc",
        type=values.size_or_zero,
        metavar="N",
        help="front-end processes on one vLLM engine (default: one per data-parallel rank)",
    )
    add(
        "--max-stream-delay-ms",
        type=values.milliseconds,
        metavar="MS",
        help=f"under load, gather text this long for one write {_default('max_stream_delay_ms')}",
    )
    add(
        "--sse-keep-alive-interval",
        type=values.interval,
        metavar="SECONDS",
        help=f"the longest silence in a stream, or 0 for any (default: {KEEP_ALIVE_SECONDS})",
    )
    add("--enable-force-include-usage", action=Switch, help="usage in every event of a stream")
    add("--root-path", metavar="PATH", help="the prefix under which a proxy serves the API")
    add(
        "--stall-timeout",
        type=values.positive_seconds,
        metavar="SECONDS",
        help=f"exit when a busy engine makes no progress for this long {_default('stall_timeout')}."
        " On vLLM, the default is no less than VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS, or 300",
    )
    add(
        "--shutdown-timeout",
        type=values.seconds,
        metavar="SECONDS",
        help=f"for open requests to finish after SIGTERM {_default('shutdown_timeout')}",
    )


def _add_store_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("stored responses, files and batches").add_argument
    add("--store", action=Switch, help="--no-store keeps nothing")
    add("--state-dir", metavar="DIR", help="keep them here, instead of only until the server exits")
    add("--max-store-bytes", type=values.size, metavar="N", help="the oldest go (default: 1G)")
    add("--max-store-age", type=values.duration, metavar="TIME", help="(default: 30d)")


def _add_access_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("access").add_argument
    listed: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--api-key", **listed, metavar="KEY", help="(default: VLLM_API_KEY)")
    add(
        "--named-api-key",
        **listed,
        metavar="NAME=KEY",
        help="a tenant's key: its data, caches and usage are kept under its name",
    )
    add(
        "--share-caches",
        action=Switch,
        help="let keys reuse each other's cached prompts, and so confirm a guess at them",
    )
    add("--allowed-origins", **listed, type=values.origins, metavar="ORIGIN", help="for CORS")
    add("--allowed-methods", **listed, type=values.names, metavar="METHOD", help="for CORS")
    add("--allowed-headers", **listed, type=values.names, metavar="HEADER", help="for CORS")
    add("--allow-credentials", action=Switch, help="for CORS")
    for name in ("keyfile", "certfile", "ca-certs"):
        add(f"--ssl-{name}", metavar="FILE")
    add("--ssl-cert-reqs", type=int, choices=(0, 1, 2), help="2 requires a client certificate")
    add("--ssl-ciphers", metavar="LIST")
    add("--enable-ssl-refresh", action=Switch, help="take up the --ssl-* files when they change")
    add("--disable-fastapi-docs", action=Switch, help="serve neither /docs nor /openapi.json")
    add("--trust-request-mm-kwargs", action=Switch, help="let requests set mm_processor_kwargs")


def _add_log_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("log").add_argument
    add("--log-level", choices=(*_LOG_LEVELS, "notset"), type=str.lower, help="ours and vLLM's")
    add("--uvicorn-log-level", choices=("trace", *_LOG_LEVELS), type=str.lower, help="ours alone")
    add("--disable-uvicorn-access-log", action=Switch, help="log no successful requests")
    add("--disable-access-log-for-endpoints", metavar="PATH,...", help="the same, for these paths")


def _default(name: str) -> str:
    return f"(default: {DEFAULTS[name]})"
