"""Copy the store in a --state-dir into PostgreSQL."""

import argparse
import os
from pathlib import Path

from endturn.core.errors import SetupError
from endturn.core.store_url import StoreUrl

_SHOWN = ("responses", "conversations", "files", "batches")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", help="the --state-dir of a server that has stopped"
    )
    parser.add_argument(
        "url", metavar="URL", nargs="?", help="an empty database (default: ENDTURN_STORE)"
    )


def run(args: argparse.Namespace) -> int:
    from endturn.store.transfer import copy_store

    text = args.url or os.environ.get("ENDTURN_STORE")
    if not text or StoreUrl.resembles(args.folder):
        raise SetupError("Give the folder, and then the database: endturn copy-store DIR URL.")
    try:
        url = StoreUrl.parse(text)
    except ValueError as error:
        raise SetupError(f"URL: {error}.") from None
    counts, is_new = copy_store(Path(args.folder).expanduser(), url)
    print(f"Copied into {url}:" if is_new else f"Nothing to do. {url} has all of it already:")
    for table in _SHOWN:
        print(f"  {table:<15}{counts[table]}")
    return 0
