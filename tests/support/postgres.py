"""A real PostgreSQL on loopback. Import the fixture `postgres` into a test module or conftest."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.tools import find_tool

PASSWORD = "s3cret-pw"


class Postgres:
    """A running server. `url` names its first database, and `new_url` makes another."""

    def __init__(self):
        self._bin = Path(find_tool("initdb")).resolve().parent
        pytest.importorskip("psycopg")
        # PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="endturn-postgres-"))
        if self._user:
            shutil.chown(self._folder, self._user)
        (self._folder / "password").write_text(PASSWORD)
        (self._folder / "password").chmod(0o644)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._names = (f"store_{number}" for number in itertools.count())
        self._run("initdb", "-Uendturn", "-Ascram-sha-256", "--pwfile=password", "-EUTF8", "-N")
        self.start()
        self.url = self.new_url()

    def new_url(self):
        """Create an empty database, and return its URL."""
        self.execute(f"CREATE DATABASE {(name := next(self._names))}", self._url_of("postgres"))
        return self._url_of(name)

    def execute(self, statement, url=None):
        """Run a statement, and return its rows."""
        import psycopg

        with psycopg.connect(url or self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off -c shared_buffers=32MB"
        self._run("pg_ctl", "start", "--wait", "--log=log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    @contextmanager
    def frozen(self):
        """Keep the connections open and answer nothing, as a lost machine does."""
        main = psutil.Process(int((self._folder / "data/postmaster.pid").read_text().split()[0]))
        main.suspend()
        processes = [main, *main.children()]
        try:
            _signal(processes, signal.SIGSTOP)
            yield
        finally:
            _signal(processes, signal.SIGCONT)

    def close(self):
        with suppress(subprocess.CalledProcessError):  # A test may have stopped it.
            self._run("pg_ctl", "stop", "--wait", "--mode=immediate")
        shutil.rmtree(self._folder)

    def _url_of(self, name):
        return f"postgresql://endturn:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def _run(self, program, *arguments):
        subprocess.run(
            [self._bin / program, *arguments],
            cwd=self._folder,
            env={"PGDATA": str(self._folder / "data"), "LC_ALL": "C", "PATH": os.defpath},
            user=self._user,
            stdout=subprocess.DEVNULL,
            check=True,
        )


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.fixture(scope="session")
def postgres():
    """A test that stops it must start it again."""
    server = Postgres()
    try:
        yield server
    finally:
        server.close()
