"""Finds the server under test and its model, before any load is sent."""

import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field

import httpx

from endturn.client.bench.config import EndpointConfig
from endturn.client.endpoint import authorization, base_urls, find_api, quote
from endturn.core.errors import SetupError, did_you_mean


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
    # Like the run itself, this uses no proxy and trusts the system's certificates.
    with httpx.Client(
        headers=authorization(key), timeout=30, trust_env=False, verify=ssl.create_default_context()
    ) as http:
        found = [find_api(http, _candidates(address), key) for address in config.endpoints]

    endpoint = found[0]
    offered, listing = endpoint.models, endpoint.model_listing or "no model"
    if not model and len(offered) != 1:
        raise SetupError(f"{endpoint.url} lists {listing}. Pass --model, or set model_params.name.")
    notices = []
    if model and offered and model not in offered:  # Some servers answer to any name.
        hint = endpoint.printable(did_you_mean(model, offered))
        notices.append(f"{endpoint.url} does not list '{model}', only {listing}.{hint}")
    route = "chat/completions" if config.api_type == "openai" else "completions"
    urls = [f"{endpoint.url.rstrip('/')}/{route}" for endpoint in found]
    return Target(urls, model or offered[0], key, notices)


def _candidates(address: str) -> list[httpx.URL]:
    urls = base_urls(re.sub(r"(/chat)?/completions/?$", "", address.strip()))
    if urls[0].userinfo or urls[0].query:
        raise SetupError("An endpoint's URL takes no password or query. Give a key as --api-key.")
    return urls
