"""Runs a test of the store on each database."""

import itertools

import pytest

from endturn.core.store_url import StoreUrl
from tests.support.postgres import postgres  # noqa: F401


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def new_location(request, tmp_path_factory):
    """A function that returns the place of a new, empty store."""
    if request.param == "sqlite":
        return lambda: str(tmp_path_factory.mktemp("store"))
    server = request.getfixturevalue("postgres")
    url = server.new_url()
    names = (f"schema_{number}" for number in itertools.count())

    def new():
        server.execute(f"CREATE SCHEMA {(name := next(names))}", url)
        return StoreUrl.parse(f"{url}?options=-csearch_path%3D{name}")

    return new


@pytest.fixture
def location(new_location):
    return new_location()
