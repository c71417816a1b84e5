"""The server under test, found and greeted before any load is put on it."""

import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field

import httpx
from pydantic import ValidationError

from endturn.client.bench.plan.config import EndpointConfig
from endturn.client.endpoint import Endpoint, Problem, bases
from endturn.errors import SetupError, did_you_mean, shorten


@dataclass(frozen=True, slots=True)
class Target:
    urls: Sequence[str]
    model: str
    api_key: str = field(repr=False)
    notices: Sequence[str]

    def quote(self, words: str) -> str:
        """The server's words, without the key and with nothing that a terminal would obey."""
        try:
            words = str(Problem.model_validate_json(words)) or words
        except ValidationError:
            words = " ".join(words.split())
        if self.api_key:
            words = words.replace(self.api_key, "[key]")
        # Shortened last: a key that is cut in two could no longer be found.
        return shorten("".join(c if c.isprintable() else " " for c in words), 200)


def locate(config: EndpointConfig, model: str) -> Target:
    key = config.api_key.strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise SetupError("The API key holds a space, a line break or a character outside ASCII.")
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


def authorization(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def _find_api(http: httpx.Client, address: str, key: str) -> tuple[Endpoint, list[str]]:
    candidates = bases(re.sub(r"(/chat)?/completions/?$", "", address.strip()))
    if candidates[0].userinfo or candidates[0].query:
        raise SetupError("An endpoint's URL takes no password or query. Give a key as --api-key.")
    endpoints = [Endpoint(http, base, key) for base in candidates]
    for endpoint in endpoints:
        if offered := endpoint.models():
            return endpoint, offered
    return endpoints[0], []
