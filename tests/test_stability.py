"""Programs written against a release keep working, and generated docs match the code."""

import json
import subprocess
import sys

from scripts import flags_page, parameter_table, surface


def test_nothing_released_is_removed_or_changed():
    released, now = json.loads(surface.SNAPSHOT.read_bytes()), surface.current()
    assert {name: now.get(name) for name in released} == released


def test_additions_are_in_the_snapshot():
    added = surface.current().keys() - json.loads(surface.SNAPSHOT.read_bytes()).keys()
    assert not added, "Run `make generated`."


def test_parameter_table_in_the_docs_is_current():
    page = parameter_table.PAGE.read_text()
    assert page == parameter_table.refreshed(page), "Run `make generated`."


def test_page_of_flags_in_the_docs_is_current():
    assert flags_page.PAGE.read_text() == flags_page.page(), "Run `make generated`."


def modules_after(program):
    command = [sys.executable, "-c", f"import sys; {program}; print(*sys.modules)"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_import_and_help_load_nothing_heavy():
    loaded = modules_after("from endturn.cli.main import build_parser as b; b().format_help()")
    assert {"torch", "vllm", "transformers", "fastapi"}.isdisjoint(loaded)


def test_mistakes_and_remote_engines_do_not_wait_for_torch():
    assert "torch" not in modules_after("import endturn.cli.serve.runner")
