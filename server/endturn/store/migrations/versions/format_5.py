"""Keep the content of files, the results of batches and their leases in the database.

`folders.py` then moves what the folders hold, outside this transaction and a file at a time.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

from endturn.store.tables import BYTES, NUMBER, TIME

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.create_table(
        "contents",
        _column("file", sa.Text, primary_key=True),
        sa.Column("size", NUMBER),
        sa.Column("held_until", TIME),
        _column("is_awaited", sa.Boolean),
    )
    op.create_table(
        "content_pieces",
        _column("file", sa.Text, primary_key=True),
        _column("position", NUMBER, primary_key=True),
        _column("data", BYTES),
    )
    op.create_table(
        "batch_leases",
        _column("batch", sa.Text, primary_key=True),
        _column("token", sa.Text),
        _column("renewals", NUMBER),
    )
    op.create_table(
        "batch_results",
        _column("batch", sa.Text, primary_key=True),
        _column("line", NUMBER, primary_key=True),
        _column("part", NUMBER, primary_key=True),
        _column("state", NUMBER),
        _column("is_last", sa.Boolean),
        _column("size", NUMBER),
        _column("chunks", sa.Text, server_default="[]"),
    )


def _column(name: str, kind: Any, **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **options)
