"""A backend on another server, from the options that can apply to one."""
# MERGED: Which key goes to an upstream. One that the operator did not name goes to no third
# party.

import ipaddress
import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import httpx

from endturn.backends.remote import RemoteBackend
from endturn.core.credentials import read_secret
from endturn.core.errors import SetupError, shorten
from endturn.generation.prepare.images import ImagePolicy
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.engines import refuse_vllm_options
from endturn.launch.options import DEFAULT_MODEL, ModelOptions
from endturn.model.checkpoint import Checkpoint
from endturn.model.files import Source
from endturn.upstreams.anthropic.engine import ANTHROPIC_URL, AnthropicEngine, anthropic_headers
from endturn.upstreams.base import RemoteEngine
from endturn.upstreams.openai.engine import OpenAIEngine, openai_headers
from endturn.upstreams.openai.profiles import load_profile
from endturn.upstreams.transport import Upstream

log = logging.getLogger(__name__)

REMOTE_ENGINES = ("remote", "anthropic")

_OF_UPSTREAMS = ("base_url", "upstream", "upstream_key_env", "upstream_timeout", "upstream_retries")
_OF_ANY_UPSTREAM = {
    *("model", "engine", "sampling_defaults", "base_url", "upstream_timeout", "upstream_retries"),
    *("allowed_media_domains", "max_images", "max_image_bytes", "max_image_pixels"),
    *("served_model_name", "image_cache_bytes", "upstream_key_env", "max_logprobs_per_request"),
    "separates_caches",
}
# Of a checkpoint, only its end tokens are used.
_OF_CHECKPOINTS = {
    *("tokenizer", "tokenizer_revision", "trust_remote_code", "download_dir", "hf_token"),
    *("tokenizer_mode", "add_stop_token", "remove_stop_token"),
}


async def open_remote(
    options: ModelOptions, sampling_defaults: Mapping[str, Any], images: ImagePolicy
) -> RemoteBackend:
    check_remote_options(options)
    engine, checkpoint = (_anthropic if options.engine == "anthropic" else _remote)(options)
    try:
        for name in sampling_defaults.keys() - engine.params:
            reason = f"the {engine.name} engine cannot apply it."
            raise SetupError(f"--sampling-defaults: {name}: {reason}")
        if options.model == DEFAULT_MODEL:
            await _confirm_default_model(engine.upstream)
    except BaseException:
        await engine.aclose()
        raise
    return RemoteBackend(
        engine, checkpoint, sampling_defaults, images, options.max_logprobs_per_request
    )


def check_remote_options(options: ModelOptions) -> None:
    """All that needs neither the upstream nor a checkpoint."""
    refuse_vllm_options(options.engine, options)
    if options.base_url:
        _url(options.base_url)
        warn_of_withheld_key(options)
    if options.engine == "anthropic":
        _allow_only(options, _OF_ANY_UPSTREAM)
        if not upstream_key(options) and not options.base_url:
            raise SetupError("--engine anthropic needs a key in ANTHROPIC_API_KEY.")
        return
    if not options.base_url:
        raise SetupError("--engine remote needs --base-url, such as http://localhost:8001/v1.")
    upstream_key(options)
    profile = load_profile(options.upstream)
    _allow_only(
        options, {*_OF_ANY_UPSTREAM, *_OF_CHECKPOINTS, "upstream", "default_chat_template_kwargs"}
    )
    if "chat_template_kwargs" not in profile.features:
        options.refuse(["default_chat_template_kwargs"], "needs --upstream vllm.")
    if "stop_token_ids" not in profile.params:
        options.refuse(_OF_CHECKPOINTS, "needs an --upstream that takes stop_token_ids.")


def refuse_upstream_options(options: ModelOptions) -> None:
    """For a local engine."""
    options.refuse(_OF_UPSTREAMS, "needs --engine remote or --engine anthropic.")


def _anthropic(options: ModelOptions) -> tuple[RemoteEngine, None]:
    key = upstream_key(options)
    url = _url(options.base_url or ANTHROPIC_URL)
    # Anthropic's SDKs take the URL without /v1, and OpenAI's with it.
    url = url.copy_with(path=f"{url.path.rstrip('/').removesuffix('/v1')}/v1")
    upstream = _upstream(url, anthropic_headers(key), key, options)
    return AnthropicEngine(upstream, options.model), None


def _remote(options: ModelOptions) -> tuple[RemoteEngine, Checkpoint | None]:
    url, key = _url(options.base_url or ""), upstream_key(options)
    if url.path == "/":
        url = url.copy_with(path="/v1")
    profile = load_profile(options.upstream)
    checkpoint = _named_checkpoint(options) if "stop_token_ids" in profile.params else None
    engine = OpenAIEngine(
        _upstream(url, openai_headers(key), key, options),
        options.model,
        profile,
        {token.id: token.text for token in checkpoint.end_tokens} if checkpoint else {},
        options.default_chat_template_kwargs,
    )
    return engine, checkpoint


def _named_checkpoint(options: ModelOptions) -> Checkpoint | None:
    """The upstream's name for its model is never looked up on the Hub: it could be anything."""
    if Source(options.model).is_folder:
        return open_checkpoint(options)
    if options.tokenizer:
        named = replace(options, model=options.tokenizer, revision=options.tokenizer_revision)
        return open_checkpoint(named)
    options.refuse(_OF_CHECKPOINTS, "needs the checkpoint. Name it with --tokenizer.")
    log.info("To add the model's end tokens to each request, name its checkpoint with --tokenizer.")
    return None


async def _confirm_default_model(upstream: Upstream) -> None:
    """The name may have been typed or left out, so the upstream is asked whether it fits."""
    names = await upstream.model_names()
    if not names:
        log.warning("The upstream lists no models. It will be asked for %s.", DEFAULT_MODEL)
    elif DEFAULT_MODEL not in names:
        listed = shorten(", ".join(map(repr, names)), 300)
        raise SetupError(f"Name the upstream's model: endturn serve MODEL. It has {listed}.")


def _upstream(
    url: httpx.URL, headers: Mapping[str, str], key: str, options: ModelOptions
) -> Upstream:
    return Upstream(url, headers, key, options.upstream_timeout, options.upstream_retries)


def _url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        # It is not quoted, since it may hold a password.
        raise SetupError("--base-url must be a URL such as http://localhost:8001/v1.")
    return url


def _allow_only(options: ModelOptions, names: Collection[str]) -> None:
    others = [field.name for field in fields(options) if field.name not in names]
    options.refuse(others, f"does not apply to the {options.engine} engine.")


class _Provider(NamedTuple):
    key_variable: str
    url_variable: str
    host: str


_PROVIDERS = {
    "remote": _Provider("OPENAI_API_KEY", "OPENAI_BASE_URL", "api.openai.com"),
    "anthropic": _Provider("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "api.anthropic.com"),
}


def upstream_key(options: ModelOptions) -> str:
    """The key to send, or an empty string for none."""
    variable = options.upstream_key_env or _PROVIDERS[options.engine].key_variable
    if variable == "none" or _is_withheld(options):
        return ""
    key = os.environ.get(variable, "").strip()
    if options.upstream_key_env and not key:  # It is not quoted, since it may be the key itself.
        raise SetupError("--upstream-key-env must name a variable that is set, or be 'none'.")
    return key and read_secret(key, os.environ, variable)


def warn_of_withheld_key(options: ModelOptions) -> None:
    variable = _PROVIDERS[options.engine].key_variable
    if os.environ.get(variable, "").strip() and _is_withheld(options):
        log.warning(
            "%s is not sent to %s, since it may be meant for another service. "
            "To send it, add --upstream-key-env %s. --upstream-key-env none hides this warning.",
            *(variable, httpx.URL(options.base_url or "").netloc.decode(), variable),
        )


def _is_withheld(options: ModelOptions) -> bool:
    if options.upstream_key_env or not options.base_url:
        return False
    provider, url = _PROVIDERS[options.engine], httpx.URL(options.base_url)
    # A provider's regional endpoints are subdomains of its host.
    is_providers = url.scheme == "https" and f".{url.host}".endswith(f".{provider.host}")
    is_paired = _has_origin_of(url, os.environ.get(provider.url_variable, ""))
    return not (is_providers or is_paired or _is_loopback(url.host))


def _has_origin_of(url: httpx.URL, text: str) -> bool:
    try:
        other = httpx.URL(text.strip())
    except httpx.InvalidURL:
        return False
    return (url.scheme, url.host, url.port) == (other.scheme, other.host, other.port)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
