"""The server under test, found and greeted before any load is put on it."""

import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field

import httpx

from endturn.client.bench.config import EndpointConfig
from endturn.client.endpoint import Endpoint, authorization, bases, quote
from endturn.core.errors import SetupError, did_you_mean, shorten


@dataclass(frozen=True, slots=True)
class Target:
    urls: Sequence[str]
    model: str
    api_key: str = field(repr=False)
    notices: Sequence[str]

    def quote(self, words: str) -> str:
        return quote(words, self.api_key)


def locate(config: EndpointConfig, model: str) -> Target:
    key = config.api_key.strip()
    # No proxy and the system's certificates, as in the run itself.
    with httpx.Client(
        headers=authorization(key), timeout=30, trust_env=False, verify=ssl.create_default_context()
    ) as http:
        found = [_find_api(http, address, key) for address in config.endpoints]

    endpoint, offered = found[0]
    listing = shorten(endpoint.printable(", ".join(offered)), 200) or "no model"
    if not model and len(offered) != 1:
        raise SetupError(f"{endpoint.url} lists {listing}. Pass --model, or set model_params.name.")
    notices = []
    if model and offered and model not in offered:  # Some servers answer to any name.
        hint = endpoint.printable(did_you_mean(model, offered))
        notices.append(f"{endpoint.url} does not list '{model}', only {listing}.{hint}")
    route = "chat/completions" if config.api_type == "openai" else "completions"
    urls = [f"{endpoint.url.rstrip('/')}/{route}" for endpoint, _ in found]
    return Target(urls, model or offered[0], key, notices)


def _find_api(http: httpx.Client, address: str, key: str) -> tuple[Endpoint, list[str]]:
    candidates = bases(re.sub(r"(/chat)?/completions/?$", "", address.strip()))
    if candidates[0].userinfo or candidates[0].query:
        raise SetupError("An endpoint's URL takes no password or query. Give a key as --api-key.")
    endpoints = [Endpoint(http, base, key) for base in candidates]
    for endpoint in endpoints:
        if offered := endpoint.models():
            return endpoint, offered
    return endpoints[0], []
