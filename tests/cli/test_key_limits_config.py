"""The limits of a named key, in each form in which an operator gives them."""

import json
import re

import pytest

from endturn.core.errors import SetupError

MODEL = ("org/m", "--engine", "transformers", "--served-model-name", "small", "any-*")


@pytest.fixture
def limits_of(dry_run, tmp_path):
    def run(named, *argv, **environ):
        (tmp_path / "c.yaml").write_text(f"named-api-key:\n  {named}")
        report = dry_run(*MODEL, "--config", tmp_path / "c.yaml", *argv, **environ)
        assert "SESAME" not in report
        return json.loads(re.search(r"--key-limits +(.*)", report)[1])

    return run


def test_limits_stand_beside_plain_secrets_and_lists(limits_of):
    web = "{secrets: [SESAME1, $NEW], models: small, tokens_per_minute: '${RATE}'}"
    named = f"web: {web}\n  jobs: [SESAME3, SESAME4]\n  ci: SESAME5"
    assert limits_of(named, NEW="SESAME2", RATE="100k") == {
        "web": {"models": ["small"], "tokens-per-minute": 100_000}
    }


def test_flags_and_variables_change_one_limit_and_keep_the_others(limits_of):
    named = "web: {max-concurrent-sequences: 8, tokens-per-minute: 5}"
    key = {"ENDTURN_NAMED_API_KEY": "web=SESAME"}
    wanted = {"web": {"max-concurrent-sequences": 8, "tokens-per-minute": 2000}}
    assert limits_of(named, "--key-limits.web.tokens-per-minute", "2k", **key) == wanted
    variable = '{"web": {"tokens-per-minute": 2000}}'
    assert limits_of(named, ENDTURN_KEY_LIMITS=variable, **key) == wanted


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("{secrets: SESAME, tokens-per-minut: 5}", "web: 'tokens-per-minut' is none.*Did you mean"),
        ("{secret: SESAME}", "Did you mean 'secrets'"),
        ("{sk-SESAME}", "web: an entry is none of"),
        ("{secrets: SESAME, tokens-per-minute: 0}", "web: tokens-per-minute: takes a count"),
        ("{secrets: SESAME, tokens-per-minute: }", "web: tokens-per-minute: takes a count"),
        ("{secrets: SESAME, max-concurrent-sequences: -1}", "max-concurrent-sequences: takes"),
        ("{secrets: x, tokens-per-minute: SESAME}", "tokens-per-minute: takes a count"),
        ("{secrets: SESAME, models: []}", "web: models: takes one or more"),
        ("{secrets: SESAME, models: [smol]}", "'web': models: 'smol' is not served. Use 'small'."),
        ("{secrets: SESAME, models: [any-*]}", "is not served"),
        ("{tokens-per-minute: 5}", "'web' has limits and no secret"),
        ("{secrets: [], tokens-per-minute: 5}", "named-api-key"),
        ("{}", "named-api-key"),
    ],
)
def test_mistake_stops_the_start_by_name_and_shows_no_secret(limits_of, entry, said):
    with pytest.raises(SetupError, match=said) as caught:
        limits_of(f"web: {entry}")
    assert "SESAME" not in str(caught.value)
