"""The triggers that count each owner's bytes and free a deleted row's text.

They follow from `tables.py`. An upgrade drops them, runs its revisions, and installs them again,
so no revision deals with triggers or with the totals.
"""

from collections.abc import Iterator

import sqlalchemy as sa

from endturn.store import tables
from endturn.store.texts import CHUNK_BYTES

_ADD_USAGE = """
    INSERT INTO usage SELECT '{kind}', {row}.owner, {bytes}
    ON CONFLICT (kind, owner) DO UPDATE SET bytes = usage.bytes + excluded.bytes;
"""
_POSTGRES_NUMBERS = "translate({row}.chunks, '[]', '{{}}')::bigint[]"
_POSTGRES_FUNCTIONS = """
    SELECT proname FROM pg_proc
    WHERE starts_with(proname, 'endturn_') AND pronamespace = to_regnamespace(current_schema())
"""


def drop_triggers(db: sa.Connection) -> None:
    if db.dialect.name == "sqlite":
        query, drop = "SELECT name FROM sqlite_schema WHERE type = 'trigger'", 'DROP TRIGGER "{}"'
    else:
        query, drop = _POSTGRES_FUNCTIONS, 'DROP FUNCTION "{}" CASCADE'
    for name in db.exec_driver_sql(query).scalars().all():
        db.exec_driver_sql(drop.format(name))


def install_triggers(db: sa.Connection) -> None:
    """Create the triggers, and count the rows that are there already."""
    db.execute(tables.usage.delete())
    triggers = _sqlite_triggers if db.dialect.name == "sqlite" else _postgres_triggers
    for table in tables.metadata.tables.values():
        for statement in (*_count_all(db, table, table.name), *triggers(db, table)):
            db.exec_driver_sql(statement)


def _sizes(db: sa.Connection, table: sa.Table, row: str) -> Iterator[tuple[str, str]]:
    """Yield each kind of usage that the table has, with the SQL for the bytes of `row`."""
    if db.dialect.name == "sqlite":
        text = f"512 * json_array_length({row}.chunks)"
    else:
        text = f"""(
            SELECT coalesce(sum(length(data) + 32), 0) FROM chunks
            WHERE number = ANY({_POSTGRES_NUMBERS.format(row=row)})
        )"""
    for kind, size in table.info.get("usage", {}).items():
        file = tables.JsonField(sa.literal_column(f"{row}.json"), "bytes").compile(db)
        yield kind, size.format(row=row, text=text, file=f"CAST({file} AS BIGINT)")


def _count_all(db: sa.Connection, table: sa.Table, rows: str, sign: str = "") -> Iterator[str]:
    for kind, size in _sizes(db, table, rows):
        total = f"{sign}sum({size}) FROM {rows} WHERE true GROUP BY {rows}.owner"
        yield _ADD_USAGE.format(kind=kind, row=rows, bytes=total)


def _sqlite_triggers(db: sa.Connection, table: sa.Table) -> Iterator[str]:
    def count(row: str, sign: str = "") -> str:
        return "".join(
            _ADD_USAGE.format(kind=kind, row=row, bytes=f"{sign}({size}) WHERE true")
            for kind, size in _sizes(db, table, row)
        )

    free = f"""
        UPDATE chunks SET data = zeroblob({CHUNK_BYTES})
        WHERE number IN (SELECT value FROM json_each(old.chunks));
        INSERT INTO free_chunks (number) SELECT value FROM json_each(old.chunks);
    """
    for event, body in _bodies(table, count("new"), count("old", "-"), free):
        yield f"CREATE TRIGGER on_{event}_{table} AFTER {event} ON {table} BEGIN {body} END"


def _postgres_triggers(db: sa.Connection, table: sa.Table) -> Iterator[str]:
    """Yield triggers that run once a statement, since each update of a total leaves a dead row."""
    added = "".join(_count_all(db, table, "added"))
    removed = "".join(_count_all(db, table, "removed", "-"))
    free = f"""
        DELETE FROM chunks WHERE number = ANY(ARRAY(
            SELECT unnest({_POSTGRES_NUMBERS.format(row="removed")}) FROM removed
        ));
    """
    for event, body in _bodies(table, added, removed, free):
        name = f"endturn_on_{event}_{table}"
        old = "OLD TABLE AS removed" * (event != "insert")
        new = "NEW TABLE AS added" * (event != "delete")
        yield f"""
            CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN {body} RETURN NULL; END $$
        """
        yield f"""
            CREATE TRIGGER {name} AFTER {event} ON {table} REFERENCING {old} {new}
            FOR EACH STATEMENT EXECUTE FUNCTION {name}()
        """


def _bodies(table: sa.Table, added: str, removed: str, free: str) -> list[tuple[str, str]]:
    deleted = removed + free if "chunks" in table.c else removed
    bodies = {"insert": added, "update": removed + added, "delete": deleted}
    return [(event, body) for event, body in bodies.items() if body]
