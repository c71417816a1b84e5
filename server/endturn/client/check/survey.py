"""Run every probe against one endpoint."""

from collections.abc import Callable
from functools import partial

from tqdm import tqdm

from endturn.client.check import sampling, shape, stopping
from endturn.client.check.prober import Prober, open_prober
from endturn.client.check.report import Finding, Report, Verdict, inconclusive
from endturn.client.endpoint import NoAnswerError, RefusedError, connect

# A probe may rely on the findings above it. Probes run one request at a time, because sharing
# a batch changes a server's rounding, and some servers keep one random state for all requests.
PROBES: dict[str, Callable[[Prober, str], Finding]] = {
    "max_tokens": stopping.cap,
    "max_completion_tokens": stopping.cap,
    "temperature": sampling.temperature,
    "seed": sampling.seed,
    "top_p": partial(sampling.truncation, value=0.0001),
    "top_k": partial(sampling.truncation, value=1),
    "min_p": partial(sampling.truncation, value=0.9999),
    "n": sampling.n,
    "frequency_penalty": partial(sampling.penalty, values=(2, -2)),
    "presence_penalty": partial(sampling.penalty, values=(2, -2)),
    "repetition_penalty": partial(sampling.penalty, values=(2, 0.5)),
    "no_repeat_ngram_size": partial(sampling.penalty, values=(1, 2)),
    "logit_bias": sampling.logit_bias,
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
        prober = open_prober(endpoint, model)
        layout = "{bar:20} {n}/{total} {elapsed} {desc}"
        with tqdm(PROBES.items(), bar_format=layout, leave=False) as progress:
            for name, probe in progress:
                progress.set_description_str(name)
                finding = _run_probe(partial(probe, prober, name))
                prober.findings[name] = (
                    _with_ignored_header(finding) if name in endpoint.ignored_fields else finding
                )
        end_of_turn = _run_probe(partial(stopping.end_of_turn, prober))
        unknown_fields = _run_probe(partial(shape.unknown_fields, prober))
        return Report(
            url=endpoint.printable(endpoint.url),
            model=endpoint.printable(prober.model),
            parameters=prober.findings,
            end_of_turn=end_of_turn,
            unknown_fields=unknown_fields,
            requests=prober.requests,
            completion_tokens=prober.tokens,
        )


def _run_probe(probe: Callable[[], Finding]) -> Finding:
    try:
        return probe()
    except RefusedError as refusal:
        return Finding(Verdict.REFUSED, str(refusal))
    except NoAnswerError as failure:
        return inconclusive(str(failure))


def _with_ignored_header(finding: Finding) -> Finding:
    """Add that the server says it ignored the field, which settles an inconclusive verdict."""
    verdict = Verdict.IGNORED if finding.verdict is Verdict.INCONCLUSIVE else finding.verdict
    return Finding(verdict, f"{finding.evidence}; the server names it in X-Endturn-Ignored")
