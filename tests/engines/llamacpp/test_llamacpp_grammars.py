import pytest

from tests.dialects.test_vllm_requests import check_min_tokens_with_a_grammar
from tests.support.special_tokens import CASES, written


@pytest.mark.parametrize(("constraint", "ids"), CASES)
def test_special_token_is_written_only_where_it_is_named(llamacpp_server, constraint, ids):
    assert written(llamacpp_server, constraint) == ids


def test_min_tokens_holds_until_the_grammar_is_complete(llamacpp_server):
    check_min_tokens_with_a_grammar(llamacpp_server)
