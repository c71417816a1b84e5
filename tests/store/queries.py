"""Looks inside a store."""

import sqlalchemy as sa

from endturn.store.tables import chunks


def one(store, query):
    return store.database.read(lambda db: db.exec_driver_sql(query).scalar())


async def is_empty(store):
    """Whether no usage is counted and no text is left."""
    texts = await store.database.read(lambda db: db.scalars(sa.select(chunks.c.data)).all())
    return not (any(b"".join(texts)) or await one(store, "SELECT sum(abs(bytes)) FROM usage"))
