"""Open a backend that forwards to another server, and decide which key that server is sent.

A key that the operator did not name goes only to its provider, to the URL in the provider's
variable, or to this machine.
"""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import httpx

from endturn.backends.remote import RemoteBackend
from endturn.core.credentials import is_loopback, read_secret
from endturn.core.errors import SetupError, shorten
from endturn.core.options import flag_of
from endturn.engines.lifetime import start_step
from endturn.generation.prepare.media.limits import MediaPolicy
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.options import CHECKPOINT, DEFAULT_MODEL, MODEL_OPTIONS, ModelOptions
from endturn.model.checkpoint import Checkpoint
from endturn.model.files import Source
from endturn.upstreams.anthropic.engine import ANTHROPIC_URL, AnthropicEngine, anthropic_headers
from endturn.upstreams.base import RemoteEngine
from endturn.upstreams.openai.engine import OpenAIEngine, openai_headers
from endturn.upstreams.openai.profiles import load_profile
from endturn.upstreams.transport import Upstream

log = logging.getLogger(__name__)


class _Provider(NamedTuple):
    key_variable: str
    url_variable: str
    host: str


_PROVIDERS = {
    "remote": _Provider("OPENAI_API_KEY", "OPENAI_BASE_URL", "api.openai.com"),
    "anthropic": _Provider("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "api.anthropic.com"),
}


async def open_remote(
    options: ModelOptions, sampling_defaults: Mapping[str, Any], media: MediaPolicy
) -> RemoteBackend:
    """Connect to the upstream. The options have passed `check_remote_options`."""
    create = _anthropic if options.engine == "anthropic" else _remote
    engine, checkpoint = await start_step(lambda: create(options))  # It opens no connection yet.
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
        engine,
        checkpoint,
        sampling_defaults,
        media,
        options.max_logprobs,
        options.max_logprobs_per_request,
    )


def check_remote_options(options: ModelOptions) -> None:
    """Check the URL, the key, and the options that depend on what the upstream supports."""
    if options.base_url:
        _url(options.base_url)
        _warn_of_withheld_key(options)
    if options.engine == "anthropic":
        if not upstream_key(options) and not options.base_url:
            raise SetupError("--engine anthropic needs a key in ANTHROPIC_API_KEY.")
        return
    if not options.base_url:
        raise SetupError("--engine remote needs --base-url, such as http://localhost:8001/v1.")
    upstream_key(options)
    profile = load_profile(options.upstream)
    if options.default_chat_template_kwargs and "chat_template_kwargs" not in profile.features:
        raise SetupError("--default-chat-template-kwargs needs --upstream vllm.")
    if "stop_token_ids" not in profile.params:
        _refuse_checkpoint_options(options, "needs an --upstream that takes stop_token_ids.")


def upstream_key(options: ModelOptions) -> str:
    """Return the key to send, or an empty string for none."""
    variable = options.upstream_key_env or _PROVIDERS[options.engine].key_variable
    if variable == "none" or _is_withheld(options):
        return ""
    key = os.environ.get(variable, "").strip()
    if options.upstream_key_env and not key:  # The value is not quoted: it may be the key itself.
        raise SetupError("--upstream-key-env must name a variable that is set, or be 'none'.")
    return key and read_secret(key, os.environ, variable)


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
    """Open the checkpoint whose end tokens go with each request, if the operator named one.

    The upstream's name for its model is never looked up on the Hub, where it could be anything.
    """
    if Source(options.model).is_folder:
        return open_checkpoint(options)
    if options.tokenizer:
        named = replace(options, model=options.tokenizer, revision=options.tokenizer_revision)
        return open_checkpoint(named)
    _refuse_checkpoint_options(options, "needs the checkpoint. Name it with --tokenizer.")
    log.info("To add the model's end tokens to each request, name its checkpoint with --tokenizer.")
    return None


async def _confirm_default_model(upstream: Upstream) -> None:
    """Check that the upstream has our default model, since the operator may have named none."""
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
        # The URL is not quoted, since it may hold a password.
        raise SetupError("--base-url must be a URL such as http://localhost:8001/v1.")
    return url


def _refuse_checkpoint_options(options: ModelOptions, reason: str) -> None:
    for name in options.given():
        if MODEL_OPTIONS[name].subject == CHECKPOINT:
            raise SetupError(f"{flag_of(name)} {reason}")


def _warn_of_withheld_key(options: ModelOptions) -> None:
    variable = _PROVIDERS[options.engine].key_variable
    if os.environ.get(variable, "").strip() and _is_withheld(options):
        log.warning(
            "%s is not sent to %s, since it may be meant for another service. "
            "To send it, add --upstream-key-env %s. --upstream-key-env none hides this warning.",
            *(variable, httpx.URL(options.base_url or "").netloc.decode(), variable),
        )


def _is_withheld(options: ModelOptions) -> bool:
    """Whether the key in the provider's usual variable must be kept from this upstream."""
    if options.upstream_key_env or not options.base_url:
        return False
    provider, url = _PROVIDERS[options.engine], httpx.URL(options.base_url)
    # A provider's regional endpoints are subdomains of its host.
    is_providers = url.scheme == "https" and f".{url.host}".endswith(f".{provider.host}")
    is_paired = _has_origin_of(url, os.environ.get(provider.url_variable, ""))
    return not (is_providers or is_paired or is_loopback(url.host))


def _has_origin_of(url: httpx.URL, text: str) -> bool:
    try:
        other = httpx.URL(text.strip())
    except httpx.InvalidURL:
        return False
    return (url.scheme, url.host, url.port) == (other.scheme, other.host, other.port)
