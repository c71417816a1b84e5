"""Load the models, run the lines that are not done yet, and show the progress."""

import asyncio
import hashlib
import os
import signal
import sys
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass

import uvloop
from prometheus_client import start_http_server
from tqdm import tqdm

from endturn.batches.job import Job, UnfinishedError
from endturn.batches.requests import InputError, Line, Requests, Survey
from endturn.batches.results import Outcome
from endturn.batches.results_file import ForeignResultsError, OtherSettingsError, ResultsFile
from endturn.cli.batch import files
from endturn.cli.batch.files import Output
from endturn.cli.config.commands import BatchOptions
from endturn.cli.process import exit_now
from endturn.core.concurrency import cancel_all
from endturn.core.errors import RequestError, SetupError
from endturn.http.app import create_app
from endturn.http.batch_client import BatchClient
from endturn.http.lifecycle import watch
from endturn.http.routes.table import IN_BATCHES
from endturn.http.settings import ServerSettings
from endturn.http.state import ServerState
from endturn.launch.fingerprint import joint_fingerprint
from endturn.launch.models import open_models
from endturn.launch.options import ModelOptions
from endturn.launch.reaper import reaping

# The summary names at most this many fields that did not take effect.
_MOST_NAMES = 32


@dataclass(frozen=True, slots=True)
class BatchRunner(BatchOptions):
    """Runs one file of requests through the server's own routes, without a socket."""

    models: tuple[ModelOptions, ...]
    settings: ServerSettings

    def run(self) -> int:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with files.open_input(self.input_file, self.output_tmp_dir) as source:
            requests = Requests(source, IN_BATCHES, self.settings.limits.max_body_bytes)
            try:
                survey = requests.survey()
            except InputError as error:
                raise SetupError(f"-i: {error}") from None
            fingerprint = joint_fingerprint(self.models)
            job_id = hashlib.sha256(f"{survey.digest} {fingerprint}".encode()).hexdigest()[:16]
            with Output(
                self.output_file, source, self.output_tmp_dir, job_id, overwrite=self.overwrite
            ) as output:
                results = self._open_results(survey, output, fingerprint)
                code = self._run_job(Job(requests, survey, results), results, output)
        return exit_now(code) if code else 0

    def _open_results(self, survey: Survey, output: Output, fingerprint: str) -> ResultsFile:
        name = " ".join(each.model for each in self.models)
        try:
            with files.explained("-o"):
                return ResultsFile(output.file, survey, name, fingerprint)
        except OtherSettingsError:
            what = (
                "results that were made with other settings, or with another version of the model. "
                "Go back to those to resume it, name"
            )
        except ForeignResultsError:
            what = "something other than this model's results for these requests. Name"
        raise SetupError(f"-o: '{output.path}' holds {what} another file, or add --overwrite.")

    def _run_job(self, job: Job, results: ResultsFile, output: Output) -> int:
        stdout = os.dup(1)
        os.dup2(2, 1)  # vLLM logs to stdout, where the results may go.
        with reaping():
            try:
                uvloop.new_event_loop().run_until_complete(self._run(job, results, output, stdout))
                output.remove_temporary()
                return 0
            except KeyboardInterrupt:
                reason, code = "Stopped.", 130
            except InputError as error:
                reason, code = f"{error} Restore it first.", 1
            except (RequestError, OSError) as error:
                reason, code = str(error), 1
            _say(f"endturn: {reason.rstrip('.')}. {self._advice(output)}")
            return code

    def _advice(self, output: Output) -> str:
        """Say where the results are, and how to go on without repeating a finished line."""
        is_empty = not os.fstat(output.file.fileno()).st_size
        if output.spares_earlier:
            errors = "" if is_empty else f" The errors are in '{output.path}'."
            return f"No line succeeded, so the earlier results were not overwritten.{errors}"
        kept = "" if is_empty else f"The results so far are in '{output.path}'. "
        if self.overwrite:
            return f"{kept}To go on, run the command again without --overwrite."
        return f"{kept}Run the same command to go on."

    async def _run(self, job: Job, results: ResultsFile, output: Output, stdout: int) -> None:
        ignored, unfinished = Counter[str](), None
        async with aclosing(results), aclosing(job):
            if before := job.total - job.remaining:
                _say(f"{before} of {job.total} lines have a result already.")
            if job.remaining:
                unfinished = await self._run_lines(job, output, ignored)
        _say(f"{results.completed} lines succeeded and {results.failed} failed.")
        for name, count in ignored.most_common():
            _say(f"{name!r} did not take effect in {count}.")
        if output.spares_earlier:
            raise unfinished or RequestError(None, "Every line was refused.")
        if unfinished and not results.completed and not files.is_plain(self.output_file):
            raise unfinished  # Results that are all errors must not replace what a URL holds.
        # The results are delivered even if lines are missing, since this disk may not last.
        try:
            with files.explained("-o"):
                output.deliver(results.in_order, stdout)
        except SetupError as error:
            raise RequestError(None, f"{error} {unfinished or ''}".strip()) from None
        if unfinished:
            raise unfinished

    async def _run_lines(
        self, job: Job, output: Output, ignored: Counter[str]
    ) -> UnfinishedError | None:
        models = await open_models(self.models, None, self.settings.max_loaded_models)
        state = ServerState(models, self.settings)
        client = BatchClient(create_app(state), state)
        if self.enable_metrics:
            start_http_server(self.settings.port, self.settings.host, state.metrics)

        async def send(line: Line) -> Outcome:
            outcome = await client.send(b"", line)
            if outcome.status == 200:
                output.replace_earlier()
            ignored.update(n for n in outcome.ignored if n in ignored or len(ignored) < _MOST_NAMES)
            return outcome

        # Twice as many lines as the engines run are in flight, so a free slot is filled at once.
        enough = 2 * sum(model.backend.max_sequences for model in state.models)
        concurrency = min(self.max_inflight or enough, self.settings.limits.max_concurrent_requests)
        running = asyncio.create_task(job.run(send, concurrency))
        showing = asyncio.create_task(_show_progress(job))
        unfinished = None
        try:
            await watch(state, running)
            running.result()
        except UnfinishedError as error:
            unfinished = error
        finally:
            await cancel_all([running, showing])
            if state.tracer:
                state.tracer.close()
        await state.pool.aclose()
        return unfinished


async def _show_progress(job: Job) -> None:
    results = job.results
    interval = 0.2 if sys.stderr.isatty() else 10  # A log keeps every update.
    with tqdm(total=job.total, initial=job.total - job.remaining, unit=" lines") as bar:
        try:
            while True:
                await asyncio.sleep(interval)
                bar.set_postfix(failed=results.failed, refresh=False)
                bar.update(job.total - job.remaining - bar.n)
        finally:
            bar.update(job.total - job.remaining - bar.n)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
