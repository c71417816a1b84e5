"""Hold one request to its key's cap on sequences and to its rate of tokens."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from endturn.core.chunk import Chunk
from endturn.core.errors import RateLimitError, RequestError
from endturn.core.metering import BYTES_PER_TOKEN, current_meter
from endturn.core.reply import Reply, Sink
from endturn.http.accounts import Account
from endturn.http.context import RequestContext
from endturn.http.errors import over_limit

# An agent's `max_tokens` is far above what it uses, so an answer has at most this many tokens set
# aside for it, and at most this share of the rate.
_MOST_SET_ASIDE, _SHARE_SET_ASIDE = 1024, 1 / 4
_PARTS = ("limit", "remaining", "reset")
_OPENAI_HEADERS = {
    kind: [f"x-ratelimit-{part}-{kind}" for part in _PARTS] for kind in ("tokens", "requests")
}
RATE_HEADERS = [
    *(name for names in _OPENAI_HEADERS.values() for name in names),
    *(f"anthropic-ratelimit-{kind}-{part}" for kind in _OPENAI_HEADERS for part in _PARTS),
]
_NO_LIMITS = nullcontext()


def admitted(
    context: RequestContext, sequences: int, param: str | None = None
) -> AbstractContextManager["Admission | None"]:
    """Count the block's sequences and tokens against the key's limits, if it has any."""
    account = context.account
    return Admission(account, context).hold(sequences, param) if account else _NO_LIMITS


class Admission:
    """One request's charge to its key's account. It is the `Meter` that backends call.

    The charge starts as the prompt and something for each answer, so that a burst of requests
    cannot all spend the same tokens. It grows with the answers, and ends as what was used.
    """

    def __init__(self, account: Account, context: RequestContext) -> None:
        self._account = account
        self._context = context
        self._task = asyncio.current_task()
        self._sequences = 0
        self._charged = 0
        self._taken = 0
        self._prompt = 0
        self._estimate = 0
        self._set_aside = 0
        self._written = 0
        """The tokens of the chunks so far. An upstream reports its usage only at the end."""
        self._unfinished: int | None = None

    @contextmanager
    def hold(self, sequences: int, param: str | None) -> Iterator["Admission"]:
        """Take places under the cap, and meter the tokens of the block."""
        account, is_batched = self._account, self._context.is_batched
        if cap := account.limits.max_concurrent_sequences:
            if sequences > cap:  # A 429 would tell the caller to retry.
                what = f"the request needs {sequences} sequences"
                raise over_limit(param, what, "the key's max-concurrent-sequences", cap)
            free = account.free_sequences(is_batched=False) or 0
            if sequences > free and not is_batched:  # A batch line has waited for its turn.
                raise self._refusal("requests", "concurrent sequences", cap, free, sequences, 1)
        account.add_sequences(sequences, is_batched=is_batched)
        self._sequences = sequences
        has_rate = bool(account.bucket.size)
        if not has_rate:
            account.end_turn(self._task)
        token = current_meter.set(self if has_rate else None)
        try:
            yield self
        except RequestError:
            if not self._written:  # A refused or failed request pays only for reported work.
                self._prompt = self._estimate = 0
            raise
        finally:
            current_meter.reset(token)
            self._settle()

    async def admit(
        self, prompt_tokens: int, answers: int = 0, max_tokens: int | None = None
    ) -> None:
        self.count(prompt_tokens)
        await self._reserve(answers, max_tokens)

    async def admit_estimate(
        self, prompt_bytes: int, answers: int = 0, max_tokens: int | None = None
    ) -> None:
        self._estimate += math.ceil(prompt_bytes / BYTES_PER_TOKEN)
        await self._reserve(answers, max_tokens)

    def count(self, prompt_tokens: int) -> None:
        if 0 < self._account.bucket.size < (total := self._prompt + prompt_tokens):
            raise self._too_large(f"The request's input counts for {total} tokens or more")
        self._prompt = total

    def watch(self, reply: Reply) -> None:
        """Charge for the reply's tokens as they come, and settle before its last is sent."""
        self._unfinished = reply.choices
        reply.add_filter(self._charging)

    def _charging(self, sink: Sink) -> Sink:
        def forward(chunk: Chunk) -> None:
            assert self._unfinished is not None
            text = len(chunk.text) + len(chunk.reasoning)
            text += sum(len(delta.arguments) for delta in chunk.call_deltas or ())
            self._written += len(chunk.token_ids) or math.ceil(text / BYTES_PER_TOKEN)
            self._unfinished -= bool(chunk.finish_reason)
            if not self._unfinished:
                self._settle()
            elif (used := self._used()) > self._charged:
                self._charge(used)
            sink(chunk)

        return forward

    async def _reserve(self, answers: int, max_tokens: int | None) -> None:
        account, bucket = self._account, self._account.bucket
        each = min(max_tokens or _MOST_SET_ASIDE, _MOST_SET_ASIDE)
        each = min(each, math.ceil(bucket.size * _SHARE_SET_ASIDE))
        self._set_aside += answers * each
        # One answer is always allowed, so that only the prompt can rule out a plain request.
        if answers and 0 < bucket.size < self._prompt + self._set_aside - each:
            needed = self._prompt + self._set_aside
            raise self._too_large(f"The request needs {needed} tokens, with {each} for each answer")
        wanted = min(max(self._prompt, self._estimate) + self._set_aside, bucket.size)
        more = wanted - self._charged
        if self._context.is_batched:
            await account.wait_for_spare_tokens(more)
            account.end_turn(self._task)
        elif seconds := bucket.seconds_until(more):
            left = math.floor(bucket.level) + self._charged
            what = "tokens per min (TPM)"
            raise self._refusal("tokens", what, bucket.size, left, wanted, seconds)
        self._charge(wanted)

    def _used(self) -> int:
        usage = self._context.usage
        prompt, written = (usage.prompt_tokens, usage.completion_tokens) if usage else (0, 0)
        if self._unfinished or not written:
            written = max(written, self._written)
        return (max(prompt, self._prompt) or self._estimate) + written

    def _settle(self) -> None:
        self._charge(self._used())
        self._account.add_sequences(-self._sequences, is_batched=self._context.is_batched)
        self._sequences = 0

    def _charge(self, total: int) -> None:
        if self._account.bucket.size:
            more, is_batched = total - self._charged, self._context.is_batched
            self._taken = self._account.charge(more, is_batched=is_batched, taken=self._taken)
            self._charged = total

    def _too_large(self, what: str) -> RequestError:
        return over_limit(None, what, "the key's tokens-per-minute", self._account.bucket.size)

    def _refusal(
        self, kind: str, what: str, limit: int, left: int, wanted: int, seconds: float
    ) -> RateLimitError:
        # The words are OpenAI's, since some clients read the wait from them.
        reason = (
            f"Rate limit reached for the key '{self._account.name}' on {what}: Limit {limit}, "
            f"Used {limit - left}, Requested {wanted}. "
            f"Please try again in {math.ceil(seconds * 1000) / 1000:.3f}s."
        )
        return RateLimitError(kind, reason, math.ceil(seconds))


def rate_headers(account: Account, *, is_anthropic: bool) -> list[tuple[bytes, bytes]]:
    """Return the state of the key's limits in OpenAI's headers, and perhaps in Anthropic's too."""
    bucket, states = account.bucket, {}
    if size := bucket.size:
        states["tokens"] = size, max(math.floor(bucket.level), 0), bucket.seconds_until(size)
    if cap := account.limits.max_concurrent_sequences:
        free = account.free_sequences(is_batched=False) or 0
        # Nobody knows when a sequence will end, so this is the same wait as in Retry-After.
        states["requests"] = cap, free, 1 if free < cap else 0
    headers: list[tuple[str, object]] = []
    for kind, (limit, left, seconds) in states.items():
        headers += zip(_OPENAI_HEADERS[kind], (limit, left, _duration(seconds)), strict=True)
        if is_anthropic:
            at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(math.ceil(time.time() + seconds)))
            names = (f"anthropic-ratelimit-{kind}-{part}" for part in _PARTS)
            headers += zip(names, (limit, left, at), strict=True)
    return [(name.encode(), str(value).encode()) for name, value in headers]


def _duration(seconds: float) -> str:
    """Write a time as OpenAI's headers do: 0s, 644ms, 1.574s or 6m0s."""
    minutes, milliseconds = divmod(math.ceil(seconds * 1000), 60_000)
    if not minutes and 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    return f"{minutes}m" * bool(minutes) + f"{milliseconds / 1000:g}s"
