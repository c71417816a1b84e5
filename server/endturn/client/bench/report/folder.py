"""The report's folder: the JSON, and a page that needs no script and no other file."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import jinja2

from endturn.client.bench.report import table
from endturn.client.bench.report.plots import plots
from endturn.client.bench.report.schema import JSON_NAME, Run, as_json
from endturn.errors import SetupError

PAGE_NAME = "report.html"


def prepare(folder: Path) -> None:
    """Called before a run, so that a bad path does not cost its results."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f"{JSON_NAME}.part"
        probe.touch()
        probe.unlink()


def write(folder: Path, runs: list[Run]) -> None:
    with _writing(folder):
        _replace(folder / JSON_NAME, as_json(runs))
        _replace(folder / PAGE_NAME, _page(runs).encode())


def _page(runs: list[Run]) -> str:
    source = files("endturn.client.bench.report").joinpath("page.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source).render(
        runs=runs,
        labels=table.labels(runs),
        rows=list(table.rows([run.summary for run in runs])),
        plots=list(plots(runs)),
        number=table.number,
    )


def _replace(path: Path, content: bytes) -> None:
    """A second Ctrl-C must not leave half a file."""
    draft = path.with_name(f"{path.name}.part")
    draft.write_bytes(content)
    draft.replace(path)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot write a report into {folder}: {error.strerror}.") from None
