"""Leases on batches. Only the server that holds a batch's lease can write its results or end it."""

import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from endturn.store.tables import batch_leases as leases


class LeaseLostError(Exception):
    """The lease has been revoked, and another server may be running the batch."""


class Beat(NamedTuple):
    """A lease as other servers see it. It changes for as long as its holder lives."""

    token: str
    renewals: int


@dataclass(frozen=True, slots=True)
class Lease:
    """One claim to a batch. Its methods work inside the caller's transaction."""

    owner: bytes
    batch_id: str
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    """The fencing token. Every write checks it, so a holder that wakes too late changes nothing."""

    def take(self, db: Connection) -> bool:
        """Take the lease, unless someone holds it."""
        if token_of(db, self.batch_id):
            return False
        db.execute(insert(leases).values(batch=self.batch_id, token=self.token, renewals=0))
        return True

    def check(self, db: Connection) -> None:
        if token_of(db, self.batch_id) != self.token:
            raise LeaseLostError

    def renew(self, db: Connection) -> None:
        ours = update(leases).filter_by(batch=self.batch_id, token=self.token)
        if not db.execute(ours.values(renewals=leases.c.renewals + 1)).rowcount:
            raise LeaseLostError

    def release(self, db: Connection) -> None:
        db.execute(delete(leases).filter_by(batch=self.batch_id, token=self.token))


def token_of(db: Connection, batch_id: str) -> str | None:
    """Return the token of the batch's lease, if someone holds it."""
    token: str | None = db.scalar(select(leases.c.token).filter_by(batch=batch_id))
    return token


def revoke(db: Connection, batch_id: str, beat: Beat) -> bool:
    """End the lease, unless it has changed since `beat`."""
    return bool(db.execute(delete(leases).filter_by(batch=batch_id, **beat._asdict())).rowcount)
