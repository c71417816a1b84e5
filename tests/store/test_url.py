"""The spellings of --store, and the password in its URL."""

import sys
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endturn.cli.config.sources import gather_settings
from endturn.cli.main import Parser, build_parser, run_with_settings
from endturn.cli.serve.command import add_arguments
from endturn.core.errors import SetupError
from endturn.core.store_url import StoreUrl

URL = "postgresql://me:hunter2@127.0.0.1:5433/app"
PARSED = StoreUrl.parse(URL)
REMOTE = "--engine", "remote", "--base-url", "http://127.0.0.1:1/v1", "--dry-run"


def gathered(*argv, **environ):
    add_arguments(parser := Parser(allow_abbrev=False))
    return gather_settings(parser, list(map(str, argv)), environ)


@pytest.mark.parametrize(
    ("argv", "store"),
    [
        (["--store", "org/m:Q4"], True),
        (["--no-store", "org/m:Q4"], False),
        (["org/m:Q4", "--no-store", "--store"], True),
        (["--store", URL, "org/m:Q4"], PARSED),
        ([f"--store={URL}", "org/m:Q4"], PARSED),
        (["org/m:Q4", "--store", URL.replace("postgresql", "postgres")], PARSED),
        (["org/m:Q4", "--store", URL, "--no-store"], False),
    ],
)
def test_flag_is_a_switch_unless_a_url_follows(argv, store):
    found = gathered(*argv)
    assert (found["model"], found["store"]) == ("org/m:Q4", store)


@pytest.mark.parametrize(
    ("name", "value", "store"),
    [
        *(("store", value, True) for value in ("true", "1", "on")),
        *(("store", value, False) for value in ("false", "0", "no")),
        ("no_store", "true", False),
        ("no_store", "1", False),
        ("no_store", "0", None),
        ("store", URL, PARSED),
    ],
)
def test_variable_and_config_take_the_same_values(tmp_path, name, value, store):
    assert gathered(**{f"ENDTURN_{name.upper()}": value}).get("store") == store
    for text in (value, "${PLACE}"):
        (config := tmp_path / "config.yaml").write_text(f"{name}: {text}")
        assert gathered("--config", config, PLACE=value).get("store") == store


def test_url_has_libpqs_meaning():
    libpq = pytest.importorskip("psycopg.conninfo").conninfo_to_dict
    for url in (
        URL,
        "postgres://me:a%40b%2F@[::1]:1,b.example:2/d%20b?sslmode=require&options=-cx%3D1",
        "postgresql:///app?host=/run/postgresql&user=me&password=a+b",
        "postgresql://%2Frun%2Fpostgresql",
    ):
        assert StoreUrl.parse(url).parameters == libpq(url)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["XX", "99", *"@:/?#&=%[], "]), min_size=1).map("".join))
def test_password_is_read_whole_or_refused_and_never_shown(password):
    for form in ("postgresql://me:{}@db/app", "postgresql://me@db/app?password={}"):
        assert StoreUrl.parse(form.format(quote(password, safe=""))).parameters == {
            "user": "me",
            "password": password,
            "host": "db",
            "dbname": "app",
        }
        try:
            shown = repr(StoreUrl.parse(form.format(password)))
        except ValueError as error:
            shown = str(error)
        assert "XX" not in shown
        assert "99" not in shown


@pytest.mark.parametrize(
    "argv",
    [
        ["--store", URL],
        ["--store", "postgresql://db/app?password=hunter2&sslpassword=hunter2"],
        ["--store", "postgresql://me:hunter2/app"],
        ["--store", "postgresql://me:a/hunter2@db/app"],
        ["--store", "postgresql:/me:hunter2@db"],
        ["--store", "mysql://me:hunter2@db/app"],
        ["--store", "host=db password=hunter2"],
        ["--store", URL, "--state-dir", "state"],
        ["--no-store", URL],
        ["--state-dir", URL],
        ["small", "--stor", "postgresql://db?password=a hunter2"],
        ["--", URL],
    ],
)
def test_dry_run_and_its_errors_never_show_the_password(argv, capsys):
    try:
        run_with_settings("serve", [*REMOTE, *argv])
        shown = capsys.readouterr().out
        assert "postgresql://" in shown
    except SetupError as error:
        shown = str(error)
    assert "store" in shown
    assert "hunter2" not in shown


def test_stray_url_of_another_command_is_not_quoted():
    with pytest.raises(SetupError, match="unrecognized arguments: <hidden>"):
        build_parser().parse_args(["copy-store", "state", "to", URL])


def test_missing_driver_names_the_extra(monkeypatch):
    from endturn.store.database import Database

    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "endturn.store.postgres", raising=False)
    with pytest.raises(SetupError, match=r"endturn\[postgres\]"):
        Database(PARSED)
