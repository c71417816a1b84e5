import pytest

from tests.support.special_tokens import CASES, written


@pytest.mark.parametrize(("constraint", "ids"), CASES)
def test_special_token_is_written_only_where_it_is_named(llamacpp_server, constraint, ids):
    assert written(llamacpp_server, constraint) == ids
