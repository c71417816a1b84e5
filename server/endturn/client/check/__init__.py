"""Find out what an OpenAI-compatible endpoint does with each parameter, from its replies alone."""

from endturn.client.check.report import Report
from endturn.client.check.survey import survey

__all__ = ["Report", "survey"]
