"""Sends the probes' requests to the model under test, within a token budget."""

import json
from collections.abc import Mapping

from endturn.client.check.report import Finding, Verdict
from endturn.client.endpoint import Endpoint, NoAnswerError, RefusedError
from endturn.client.reply import ProbeReply
from endturn.core.errors import SetupError, did_you_mean, shorten

Fields = Mapping[str, object]

TOKEN_BUDGET = 3000
CAPS = ("max_tokens", "max_completion_tokens")
# Every prompt has a short answer, in case no parameter can stop the server.
QUESTION = "What is the capital of France?"


class Prober:
    """Sends requests, caches their replies, and holds the findings that later probes rely on."""

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self.endpoint = endpoint
        self.model = model
        self.findings: dict[str, Finding] = {}
        self.requests = 0
        self.tokens = 0
        self._streams = True
        self._offered_cap = CAPS[0]
        self._replies: dict[str, ProbeReply] = {}
        self._acceptance: dict[tuple[str, object], bool] = {}

    def find_baseline(self) -> None:
        """Find a plain request that the server accepts, so a later refusal is due to a probe."""
        refusals = []
        for self._streams in (True, False):
            for self._offered_cap in CAPS:
                try:
                    self.ask(QUESTION, 4)
                except RefusedError as refusal:
                    refusals.append(refusal)
                else:
                    return
        raise refusals[0]

    def is_working(self, name: str) -> bool:
        return name in self.findings and self.findings[name].verdict is Verdict.WORKS

    @property
    def cap(self) -> str | None:
        """The field that is known to limit a reply's length."""
        return next(filter(self.is_working, CAPS), None)

    def ask(
        self, prompt: str, tokens: int, fields: Fields | None = None, repeat: int = 0
    ) -> ProbeReply:
        """Get a reply of about `tokens` at most. Only a new `repeat` number resends a request."""
        cap = {self.cap or self._offered_cap: tokens}
        return self.send(prompt, tokens, {**cap, **(fields or {})}, repeat)

    def send(self, prompt: str, limit: int, fields: Fields, repeat: int = 0) -> ProbeReply:
        """Like `ask`, but without adding a field that limits the length."""
        body = {"model": self.model, "messages": [{"role": "user", "content": prompt}], **fields}
        # Until a length limit is known to work, only closing a stream can stop a reply.
        if self._streams and not self.cap:
            body["stream"] = True
        key = json.dumps([body, limit, repeat], sort_keys=True)
        if key not in self._replies:
            if self.tokens >= TOKEN_BUDGET:
                raise NoAnswerError(f"the budget of {TOKEN_BUDGET} tokens is spent")
            self.requests += 1
            self._replies[key] = self.endpoint.chat(body, limit)
            self.tokens += self._replies[key].size
        return self._replies[key]

    def accepted(self, **fields: object) -> Fields:
        """Return those of the fields that the server does not refuse."""
        return {name: value for name, value in fields.items() if self._accepts(name, value)}

    def repeatable(self) -> Fields:
        """Return fields that fix the reply. There are two, since either may be ignored."""
        return self.accepted(temperature=0, seed=1)

    def seeded(self, seed: int) -> Fields:
        return {"seed": seed} if self.accepted(seed=1) else {}

    def quote(self, text: str) -> str:
        return f'"{shorten(self.endpoint.printable(text.strip()), 48)}"'

    def _accepts(self, name: str, value: object) -> bool:
        if (name, value) not in self._acceptance:
            try:
                self.ask(QUESTION, 4, {name: value})
            except (RefusedError, NoAnswerError):
                self._acceptance[name, value] = False
        return self._acceptance.setdefault((name, value), True)


def open_prober(endpoint: Endpoint, model: str | None) -> Prober:
    """Choose the model, and check that it answers a plain request."""
    names, listing = endpoint.models, endpoint.model_listing
    if model is None:
        if not names:
            raise SetupError(f"{endpoint.url} lists no models. Check the URL, or pass --model.")
        if len(names) > 1:
            raise SetupError(
                f"{endpoint.url} has several models. Pass --model with one of: {listing}"
            )
        model = names[0]

    prober = Prober(endpoint, model)
    try:
        prober.find_baseline()
    except (RefusedError, NoAnswerError) as error:
        # Some servers accept names that they do not list, so the list only explains a failure.
        hint = ""
        if names and model not in names:
            hint = endpoint.printable(did_you_mean(model, names)) or f" It lists: {listing}"
        raise SetupError(
            f"{endpoint.url} does not answer a plain chat request "
            f"for '{shorten(endpoint.printable(model))}' ({error}).{hint}"
        ) from error
    return prober
