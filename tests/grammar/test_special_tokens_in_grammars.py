"""A model that wants nothing but one special token gets it only where the constraint names it."""

import pytest

from tests.support.special_tokens import CASES, written


@pytest.mark.parametrize(("constraint", "ids"), CASES)
def test_special_token_is_written_only_where_it_is_named(server, constraint, ids):
    assert written(server, constraint) == ids
