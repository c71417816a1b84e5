"""Keep new text in chunks, and count each owner's bytes."""

import sqlalchemy as sa
from alembic import op

from endturn.store.tables import BYTES, NUMBER

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.create_table(
        "chunks",
        sa.Column("number", NUMBER, primary_key=True, autoincrement=False),
        sa.Column("data", BYTES, nullable=False),
    )
    op.create_table(
        "free_chunks",
        sa.Column("position", NUMBER, primary_key=True),
        sa.Column("number", NUMBER, nullable=False),
    )
    for table in ("responses", "items"):
        op.add_column(table, sa.Column("chunks", sa.Text, nullable=False, server_default="[]"))
    op.create_table(
        "usage",
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("owner", BYTES, primary_key=True),
        sa.Column("bytes", NUMBER, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("responses_by_owner", "responses", ["owner", "stored_at"])
    op.create_index("files_by_expiry", "files", ["expires_at"])
