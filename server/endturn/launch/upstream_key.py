"""Which key goes to an upstream. One that the operator did not name goes to no third party."""

import ipaddress
import logging
import os
from typing import NamedTuple

import httpx

from endturn.credentials import read_secret
from endturn.errors import SetupError
from endturn.launch.options import ModelOptions

log = logging.getLogger(__name__)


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
