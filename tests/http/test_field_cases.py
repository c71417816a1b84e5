"""Requests of the kinds that broke other servers, sent by their own runner."""

import re

import pytest

from tests.support.field_cases import run_field_cases
from tests.support.server import BOTH_ENGINES
from tests.support.shared import needs_shared

# This case expects a 400. As in vLLM, max_completion_tokens wins.
OUTDATED = {"two names for one limit, unequal"}


@needs_shared
@pytest.mark.parametrize("local_engine", BOTH_ENGINES)
@pytest.mark.parametrize("name", ["stopping", "requests", "sampling"])
def test_field_cases_hold(server, name):
    result = run_field_cases(server, name)
    failed = set(re.findall(r"^FAIL (.*?): ", result.stdout, re.MULTILINE))
    assert "cases hold" in result.stdout and failed <= OUTDATED, result.stdout


@needs_shared
def test_stale_checkpoint_cases_hold(vllm_server):
    result = run_field_cases(vllm_server, "stale-checkpoint")
    assert result.returncode == 0, result.stdout
