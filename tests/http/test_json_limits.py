"""A body is refused exactly when it is past a limit on its JSON."""

import pytest

from endturn.core.errors import RequestError
from endturn.http.body import _decode
from endturn.http.settings import Limits


@pytest.mark.parametrize("innermost", ["[]", "{}", '["[[", 1]', '{"a": null}'])
@pytest.mark.parametrize("level", ["[1, %s]", '{"a": %s, "b": "{"}'])
def test_nesting_is_refused_from_one_level_past_the_limit(level, innermost):
    raw = ('{"model": "m", "metadata": %s}' % (level % level % innermost)).encode()
    assert _decode(raw, Limits(max_json_depth=4))["model"] == "m"
    with pytest.raises(RequestError, match="--max-json-depth") as refusal:
        _decode(raw, Limits(max_json_depth=3))
    assert refusal.value.param == "metadata"


def test_values_are_refused_from_one_past_the_limit():
    raw = b'{"a":[[],[],1]}'
    assert _decode(raw, Limits(max_json_values=6)) == {"a": [[], [], 1]}
    with pytest.raises(RequestError, match="--max-json-values"):
        _decode(raw, Limits(max_json_values=5))
