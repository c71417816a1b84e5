"""Share a limit on what is in flight between the owners of keys."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from endturn.http.context import RequestContext
from endturn.http.errors import overloaded


@dataclass(slots=True)
class _Ledger:
    total: int = 0
    held: dict[bytes, int] = field(default_factory=dict)
    """The amount of each owner that holds any."""


class Quota:
    """An amount that requests borrow from. When it runs out they are refused, never queued.

    An owner may take whatever is free. It may also always take an equal share among the owners
    that hold any, even where another took everything first. Nothing is taken back, so the total
    then exceeds the size until the other's requests end. With n owners it stays within
    size * (1 + 1/2 + ... + 1/n).

    Batch lines have a separate amount of the same size, so they take nothing from live callers.
    """

    def __init__(self, size: int, what: str) -> None:
        self.size = size
        """It may change at any time. What has been taken goes on counting."""
        self._what = what
        self._ledgers = {False: _Ledger(), True: _Ledger()}

    def spare(self, context: RequestContext) -> int:
        """Return the most that this request could take now."""
        ledger = self._ledgers[context.is_batched]
        held = ledger.held.get(context.owner, 0)
        share = max(self.size // (len(ledger.held) + (not held)), 1)
        return max(self.size - ledger.total, share - held, 0)

    def take(self, context: RequestContext, amount: int) -> None:
        """Take the whole amount, or refuse the request and take nothing."""
        if amount > self.spare(context):
            raise overloaded(f"{self.size} {self._what}")
        self._add(context, amount)

    def give_back(self, context: RequestContext, amount: int) -> None:
        self._add(context, -amount)

    @contextmanager
    def borrow(self, context: RequestContext, amount: int) -> Iterator[None]:
        self.take(context, amount)
        try:
            yield
        finally:
            self._add(context, -amount)

    def _add(self, context: RequestContext, amount: int) -> None:
        ledger = self._ledgers[context.is_batched]
        ledger.total += amount
        if held := ledger.held.pop(context.owner, 0) + amount:
            ledger.held[context.owner] = held
