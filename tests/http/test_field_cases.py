"""Requests of the kinds that broke other servers, sent by their own runner."""

import pytest

from tests.support.field_cases import check_field_cases
from tests.support.server import BOTH_ENGINES
from tests.support.shared import needs_shared


@needs_shared
@pytest.mark.parametrize("local_engine", BOTH_ENGINES)
@pytest.mark.parametrize("name", ["stopping", "requests", "sampling"])
def test_field_cases_hold(server, name):
    check_field_cases(server, name)


@needs_shared
def test_stale_checkpoint_cases_hold(vllm_server):
    check_field_cases(vllm_server, "stale-checkpoint")
