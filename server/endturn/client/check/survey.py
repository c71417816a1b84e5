"""Run every probe against one endpoint."""

from collections.abc import Callable
from functools import partial

from tqdm import tqdm

from endturn.client.check import penalties, sampling, shape, stopping
from endturn.client.check.finding import Finding, Verdict, inconclusive
from endturn.client.check.report import Report
from endturn.client.check.subject import Subject, meet
from endturn.client.endpoint import NoAnswerError, RefusedError, connect

# A probe may lean on the findings above it. They run one request at a time, because sharing a
# batch changes a server's rounding, and some servers keep one random state for all requests.
PROBES: dict[str, Callable[[Subject, str], Finding]] = {
    "max_tokens": stopping.cap,
    "max_completion_tokens": stopping.cap,
    "temperature": sampling.temperature,
    "seed": sampling.seed,
    "top_p": partial(sampling.truncation, value=0.0001),
    "top_k": partial(sampling.truncation, value=1),
    "min_p": partial(sampling.truncation, value=0.9999),
    "n": sampling.n,
    "frequency_penalty": partial(penalties.penalty, values=(2, -2)),
    "presence_penalty": partial(penalties.penalty, values=(2, -2)),
    "repetition_penalty": partial(penalties.penalty, values=(2, 0.5)),
    "no_repeat_ngram_size": partial(penalties.penalty, values=(1, 2)),
    "logit_bias": penalties.logit_bias,
    "stop": stopping.stop,
    "stop_token_ids": stopping.stop_token_ids,
    "min_tokens": stopping.min_tokens,
    "ignore_eos": stopping.ignore_eos,
    "logprobs": shape.logprobs,
    "top_logprobs": shape.top_logprobs,
    "response_format": shape.response_format,
}


def survey(address: str, model: str | None, api_key: str | None) -> Report:
    with connect(address, api_key) as endpoint:
        subject = meet(endpoint, model)
        layout = "{bar:20} {n}/{total} {elapsed} {desc}"
        with tqdm(PROBES.items(), bar_format=layout, leave=False) as progress:
            for name, probe in progress:
                progress.set_description_str(name)
                finding = attempt(partial(probe, subject, name))
                subject.findings[name] = admit(finding) if name in endpoint.admitted else finding
        end_of_turn = attempt(partial(stopping.end_of_turn, subject))
        unknown_fields = attempt(partial(shape.unknown_fields, subject))
        return Report(
            url=endpoint.printable(endpoint.url),
            model=endpoint.printable(subject.model),
            parameters=subject.findings,
            end_of_turn=end_of_turn,
            unknown_fields=unknown_fields,
            requests=subject.requests,
            completion_tokens=subject.tokens,
        )


def attempt(probe: Callable[[], Finding]) -> Finding:
    try:
        return probe()
    except RefusedError as refusal:
        return Finding(Verdict.REFUSED, str(refusal))
    except NoAnswerError as failure:
        return inconclusive(str(failure))


def admit(finding: Finding) -> Finding:
    """The server's own word settles what the replies left open."""
    verdict = Verdict.IGNORED if finding.verdict is Verdict.INCONCLUSIVE else finding.verdict
    return Finding(verdict, f"{finding.evidence}; the server names it in X-Endturn-Ignored")
