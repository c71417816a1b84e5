"""Add background responses and conversations."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from endturn.store.tables import BYTES, NUMBER, TIME

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("responses", sa.Column("status", sa.Text))
    op.add_column("responses", sa.Column("lease_until", TIME))
    op.add_column("responses", sa.Column("event_bytes", NUMBER))
    _add_text_table("response_events", response=sa.Text, stop=NUMBER, owner=BYTES)
    op.create_index("events_in_order", "response_events", ["response", "stop"], unique=True)
    key = sa.PrimaryKeyConstraint("id")
    _add_text_table("conversations", key, id=sa.Text, owner=BYTES, written_at=TIME)
    op.create_index("conversations_by_age", "conversations", ["written_at"])
    items = "conversation_items"
    _add_text_table(items, conversation=sa.Text, position=NUMBER, id=sa.Text, owner=BYTES)
    op.create_index("items_in_order", items, ["conversation", "position"], unique=True)
    op.create_index("items_by_id", items, ["conversation", "id"], unique=True)


def _add_text_table(table: str, *constraints: sa.Constraint, **columns: Any) -> None:
    op.create_table(
        table,
        *(sa.Column(name, kind, nullable=False) for name, kind in columns.items()),
        sa.Column("chunks", sa.Text, nullable=False, server_default="[]"),
        *constraints,
    )
