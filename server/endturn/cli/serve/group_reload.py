"""Reload several front ends. Their parent reads the config once, and hands it to each of them."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait

from endturn.cli.serve.hangups import taking_hangups
from endturn.cli.serve.reload import ConfigTracker
from endturn.http.reloading import Reloader, ReloadReport
from endturn.http.settings import ServerSettings
from endturn.http.state import ServerState


@dataclass(frozen=True, slots=True)
class Link:
    """One end of the two pipes between the parent and a front end."""

    reports: Connection
    """The front end asks for a reload, and the parent answers with the report."""
    settings: Connection
    """The parent sends what `Reloader.apply` takes, and the front end answers when it has run."""

    @contextmanager
    def reloading(self, state: ServerState) -> Iterator[Reloader]:
        """Yield the reloader of one front end, which follows the parent. SIGHUP stays held here."""
        reloader, loop = Reloader(state, self._ask_parent), asyncio.get_running_loop()

        def follow() -> None:
            with suppress(EOFError, OSError):  # The parent has ended.
                while True:
                    applying = reloader.apply(self.settings.recv())
                    self.settings.send(asyncio.run_coroutine_threadsafe(applying, loop).result())

        threading.Thread(target=follow, name="endturn-reload", daemon=True).start()
        yield reloader

    async def _ask_parent(self, _: Reloader) -> ReloadReport:
        self.reports.send(None)
        report: ReloadReport = await asyncio.to_thread(self.reports.recv)
        return report


@contextmanager
def reloading_group(tracker: ConfigTracker, size: int) -> Iterator[list[Link]]:
    """Reload at SIGHUP or when a front end asks, during the block. Yield the front ends' links."""
    pipes = [(Pipe(), Pipe()) for _ in range(size)]
    ours, theirs = ([Link(first[end], second[end]) for first, second in pipes] for end in (0, 1))
    hangups, hang_up = Pipe(duplex=False)

    def run() -> None:
        with suppress(EOFError, OSError):  # The pipes close as the server stops.
            while askers := wait([hangups, *(link.reports for link in ours)]):
                waiting = [link.reports for link in ours if link.reports in askers]
                for pipe in waiting:
                    pipe.recv()
                while hangups.poll():
                    hangups.recv()
                report = _reload(tracker, ours)
                for pipe in waiting:
                    pipe.send(report)

    def on_hangup() -> None:
        if not hangups.poll():  # One that waits is enough, and a full pipe would block.
            hang_up.send(None)

    threading.Thread(target=run, name="endturn-reload", daemon=True).start()
    with taking_hangups(on_hangup):
        yield theirs


def _reload(tracker: ConfigTracker, links: list[Link]) -> ReloadReport:
    try:
        config = tracker.read()
    except Exception as error:
        _apply_everywhere(None, links)
        return tracker.refuse(error)
    _apply_everywhere(config.settings, links)
    return tracker.accept(config)


def _apply_everywhere(settings: ServerSettings | None, links: list[Link]) -> None:
    for link in links:
        link.settings.send(settings)
    for link in links:
        link.settings.recv()
