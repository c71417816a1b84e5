"""Load the models, run the lines that have no result yet, and show how far that is."""

import asyncio
import os
import signal
import sys
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass
from typing import BinaryIO

import uvloop
from prometheus_client import start_http_server
from tqdm import tqdm

from endturn.batches.job import Job
from endturn.batches.requests import Line, Requests
from endturn.batches.results import ForeignResultsError, Outcome
from endturn.cli.batch import files
from endturn.errors import RequestError, SetupError
from endturn.http.app import create_app
from endturn.http.batch_client import BatchClient
from endturn.http.routes.table import IN_BATCHES
from endturn.http.settings import Settings
from endturn.http.state import ServerState
from endturn.http.watchdog import watch
from endturn.launch.models import open_models
from endturn.launch.options import ModelOptions
from endturn.launch.reaper import reaping
from endturn.tasks import cancel_all

_MOST_NAMES = 32


@dataclass(frozen=True, slots=True)
class BatchRunner:
    models: tuple[ModelOptions, ...]
    settings: Settings
    input_file: str = ""
    output_file: str = ""
    overwrite: bool = False
    output_tmp_dir: str | None = None
    max_inflight: int | None = None
    enable_metrics: bool = False

    def run(self) -> int:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with (
            files.open_input(self.input_file, self.output_tmp_dir) as source,
            files.open_output(self.output_file, source, self.output_tmp_dir) as output,
            os.fdopen(os.dup(1), "wb") as stdout,
            reaping(),
        ):
            os.dup2(2, 1)  # vLLM logs to stdout, where the results may go.
            if self.overwrite:
                output.truncate(0)
            try:
                uvloop.new_event_loop().run_until_complete(self._run(source, output, stdout))
                return 0
            except KeyboardInterrupt:
                reason, code = "Stopped.", 130
            except (RequestError, OSError) as error:
                reason, code = str(error), 1
            resumes = files.is_plain(self.output_file)
            _say(f"endturn: {reason}" + " Run the same command to go on." * resumes)
        os._exit(code)  # Exit handlers would wait for a busy engine's threads.

    async def _run(self, source: BinaryIO, output: BinaryIO, stdout: BinaryIO) -> None:
        requests = Requests(source, IN_BATCHES, self.settings.limits.max_body_bytes)
        try:
            job = await Job.open(requests, output, " ".join(each.model for each in self.models))
        except ForeignResultsError:
            raise SetupError(
                f"-o: '{self.output_file}' holds something other than this model's results for "
                "these requests. Name another file, or add --overwrite."
            ) from None
        async with aclosing(job):
            results, ignored = job.results, Counter[str]()
            if before := results.completed + results.failed:
                _say(f"{before} of {job.total} lines have a result already.")
            if before < job.total:
                await self._run_lines(job, ignored)
            size = output.seek(0, os.SEEK_END)
            await job.on_disk(files.deliver, self.output_file, results.in_order(), size, stdout)
        _say(f"{results.completed} lines succeeded and {results.failed} failed.")
        for name, count in ignored.most_common():
            _say(f"{name!r} did not take effect in {count}.")

    async def _run_lines(self, job: Job, ignored: Counter[str]) -> None:
        state = ServerState(await open_models(self.models), self.settings)
        client = BatchClient(create_app(state), state)
        if self.enable_metrics:
            start_http_server(self.settings.port, self.settings.host, state.metrics)

        async def send(line: Line) -> Outcome:
            outcome = await client.send(b"", line)
            ignored.update(n for n in outcome.ignored if n in ignored or len(ignored) < _MOST_NAMES)
            return outcome

        # Twice what the engines run, so that a place that comes free is filled at once.
        enough = 2 * sum(model.backend.max_sequences for model in state.models)
        concurrency = min(self.max_inflight or enough, self.settings.limits.max_concurrent_requests)
        running = asyncio.create_task(job.run(send, concurrency))
        showing = asyncio.create_task(_show_progress(job))
        try:
            await watch(state, running)
            running.result()
        finally:
            await cancel_all([running, showing])
        await state.models.aclose()


async def _show_progress(job: Job) -> None:
    results = job.results
    interval = 0.2 if sys.stderr.isatty() else 10  # In a log, every update stays.
    with tqdm(total=job.total, initial=results.completed + results.failed, unit=" lines") as bar:
        try:
            while True:
                await asyncio.sleep(interval)
                bar.set_postfix(failed=results.failed, refresh=False)
                bar.update(results.completed + results.failed - bar.n)
        finally:
            bar.update(results.completed + results.failed - bar.n)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
