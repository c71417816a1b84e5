"""Create a store, or upgrade it to the present format."""

import logging
import threading
from pathlib import Path

import sqlalchemy as sa

from endturn.store.tables import FORMAT, metadata
from endturn.store.triggers import drop_triggers, install_triggers

VERSION_TABLE = sa.Table(
    "endturn_version", sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)
"""Alembic's record of the last revision. A revision's id is the number of its format."""

# Alembic keeps the running migration in module variables.
_ALEMBIC = threading.Lock()


class LaterFormatError(Exception):
    """A later release wrote the store."""


def migrate(db: sa.Connection, folder: Path | None) -> None:
    """Bring the store to `FORMAT`. Call it as a write job, so that only one process does."""
    found = _format_of(db)
    if found > FORMAT:
        reason = f"a later endturn wrote it, in format {found}, and this one reads up to {FORMAT}"
        raise LaterFormatError(reason)
    if found == FORMAT:
        return
    if found:
        drop_triggers(db)
        _stamp(db, found)
        _upgrade(db, folder)
    else:  # Every start with a temporary store comes here, so this does not import Alembic.
        metadata.create_all(db, checkfirst=False)
    install_triggers(db)
    _stamp(db, FORMAT)


def _format_of(db: sa.Connection) -> int:
    if db.dialect.name == "sqlite":  # Every release reads and writes this number.
        return int(db.exec_driver_sql("PRAGMA user_version").scalar_one())
    has_table = sa.inspect(db).has_table(VERSION_TABLE.name)
    return int(db.execute(sa.select(VERSION_TABLE)).scalar_one()) if has_table else 0


def _stamp(db: sa.Connection, number: int) -> None:
    VERSION_TABLE.create(db, checkfirst=True)
    db.execute(VERSION_TABLE.delete())
    db.execute(VERSION_TABLE.insert(), {"version_num": str(number)})
    if db.dialect.name == "sqlite":
        db.exec_driver_sql(f"PRAGMA user_version = {number}")


def _upgrade(db: sa.Connection, folder: Path | None) -> None:
    # Alembic logs each of its plugins as it is imported.
    logging.getLogger("alembic").setLevel(logging.WARNING)
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": db, "folder": folder})
    config.set_main_option("script_location", "endturn.store:migrations")
    with _ALEMBIC:
        command.upgrade(config, str(FORMAT))
