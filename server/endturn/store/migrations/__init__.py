"""Alembic's revisions, which upgrade an older store. A released revision never changes."""
