"""Alembic runs this to apply revisions, inside the transaction that `schema.migrate` is given.

A revision finds the `--state-dir` in `context.config.attributes["folder"]`, which is None on
PostgreSQL. The triggers are absent while it runs.
"""

from alembic import context

from endturn.store.schema import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE.name)
context.run_migrations()
