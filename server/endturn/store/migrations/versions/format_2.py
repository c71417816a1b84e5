"""Add files and batches."""

import sqlalchemy as sa
from alembic import op

from endturn.store.tables import BYTES, NUMBER, TIME

revision = "2"
down_revision = "1"


def upgrade() -> None:
    for table in ("files", "batches"):
        op.create_table(
            table,
            sa.Column("number", NUMBER, primary_key=True),
            sa.Column("id", sa.Text, nullable=False, unique=True),
            sa.Column("owner", BYTES, nullable=False),
            sa.Column("expires_at", TIME, nullable=table == "batches"),
            sa.Column("json", sa.Text, nullable=False),
        )
    op.create_index("batches_by_expiry", "batches", ["expires_at"])
