"""A probe's verdict on a parameter, with its evidence."""

from dataclasses import dataclass
from enum import StrEnum
from functools import partial


class Verdict(StrEnum):
    WORKS = "works"
    IGNORED = "ignored"
    REFUSED = "refused"
    INCONCLUSIVE = "inconclusive"
    # These three describe how the server behaves in general, never a parameter.
    ENDS = "ends"
    RUNS_ON = "runs_on"
    SWALLOWED = "swallowed"


@dataclass(frozen=True, slots=True)
class Finding:
    verdict: Verdict
    evidence: str


works = partial(Finding, Verdict.WORKS)
ignored = partial(Finding, Verdict.IGNORED)
inconclusive = partial(Finding, Verdict.INCONCLUSIVE)
