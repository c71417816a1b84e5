"""Opens a job as `endturn batch` does."""

from contextlib import aclosing, asynccontextmanager

from endturn.batches.job import Job
from endturn.batches.results_file import ResultsFile


@asynccontextmanager
async def open_job(requests, output):
    survey = requests.survey()
    async with (
        aclosing(ResultsFile(output, survey, "model")) as results,
        aclosing(Job(requests, survey, results)) as job,
    ):
        yield job
