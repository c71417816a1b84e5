"""Responses and their items. This is the oldest format, so no store is upgraded to it."""

revision = "1"
down_revision = None
