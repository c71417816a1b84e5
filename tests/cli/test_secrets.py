"""Every way of giving a secret expands and checks it alike."""

import json

import pytest

from endturn import Model
from endturn.cli.config.models import model_options
from endturn.cli.config.sources import gather_settings
from endturn.cli.main import Parser
from endturn.cli.serve import command as serve
from endturn.core.errors import SetupError
from endturn.launch.options import ModelOptions
from endturn.launch.upstreams import check_remote_options

VARIABLES = {"WEB_KEY": "the-secret", "EMPTY": "", "NESTED": "${WEB_KEY}", "NULL": "null"}
# Each gives a config's text, the flags and the variables for one key.
WAYS = {
    "flag": lambda key: ("", [f"--api-key={key}"], {}),
    "named flag": lambda key: ("", ["--named-api-key", f"web={key}"], {}),
    "variable": lambda key: ("", [], {"ENDTURN_API_KEY": key}),
    "named variable": lambda key: ("", [], {"ENDTURN_NAMED_API_KEY": f"web={key}"}),
    "vLLM's variable": lambda key: ("", [], {"VLLM_API_KEY": key}),
    "value": lambda key: (f"api-key: {json.dumps(key)}", [], {}),
    "list": lambda key: (f"api-key: [{json.dumps(key)}]", [], {}),
    "pair": lambda key: (f"named-api-key: {json.dumps(f'web={key}')}", [], {}),
    "pairs": lambda key: (f"named-api-key: [{json.dumps(f'web={key}')}]", [], {}),
    "map": lambda key: (f"named-api-key:\n  web: {json.dumps(key)}", [], {}),
    "list of maps": lambda key: (f"named-api-key:\n- web: {json.dumps(key)}", [], {}),
    "map of lists": lambda key: (f"named-api-key:\n  web: [{json.dumps(key)}]", [], {}),
}
NOT_KEYS = [
    *("", " ", "null", "None", "~", "True", "false", "no", "<no value>", '""', "[]"),
    *("$UNSET", "${UNSET}", "$EMPTY", "${UNSET:-}", "sk-${EMPTY}", "$NESTED", "$NULL"),
    *("$web_key", "sk-$WEB_KEY", "$(WEB_KEY)", "{{key}}", "%WEB_KEY%", "${WEB_KEY"),
    *('"SESAME"', "SESAME b=SESAME2", "SESAME\nSESAME2", "SESAME\N{ZERO WIDTH SPACE}"),
]


@pytest.fixture(scope="module")
def gather(tmp_path_factory):
    config = tmp_path_factory.mktemp("secrets") / "c.yaml"
    parser = Parser(allow_abbrev=False)
    serve.add_arguments(parser)

    def settings(text, argv=(), environ=None):
        config.write_text(text)
        argv = ["org/m", *argv, "--config", str(config)]
        return gather_settings(parser, argv, VARIABLES | (environ or {}))

    return settings


def complaint(function, *arguments, **options):
    with pytest.raises(SetupError) as refused:
        function(*arguments, **options)
    assert "SESAME" not in str(refused.value)
    return str(refused.value)


def keys_in(settings):
    return [*settings.get("api_key", ()), *(key for _, key in settings.get("named_api_key", ()))]


@pytest.mark.parametrize("way", WAYS)
def test_variable_is_filled_in_and_a_real_key_is_kept(gather, way):
    for text in "$WEB_KEY", "${WEB_KEY}", "${UNSET:-the-secret}", " the-secret\n":
        assert keys_in(gather(*WAYS[way](text))) == ["the-secret"]
    for key in "0123", "c2VjcmV0+/==", "p4$s#w{rd", "$2b$12$abc":
        assert keys_in(gather(*WAYS[way](key))) == [key]


@pytest.mark.parametrize("way", WAYS)
def test_placeholder_or_mangled_key_stops_the_start(gather, way):
    for text in NOT_KEYS:
        assert "api-key" in complaint(gather, *WAYS[way](text)).lower().replace("_", "-"), text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("named-api-key: {web: null}", "web: the key is a word such as null"),
        ("named-api-key: {web: true}", "web: the key is a word such as null"),
        ("api-key: no", "the key is a word such as null"),
        ("named-api-key: {web: {a: SESAME}}", "is none of secrets"),
        ("named-api-key: {web: SESAME, web: SESAME2}", "'web' is set twice"),
        ("named-api-key: {web=SESAME: x}", "takes NAME=KEY"),
        ("named-api-key: a=SESAME,b=SESAME2", "several NAME=KEY pairs"),
        ("named-api-key: {a: $WEB_KEY, b: the-secret}", "two names, 'a' and 'b'"),
        ("named-api-key: {a: SESAME}\napi-key: SESAME", "'a' is also an --api-key"),
        ("api-key: *SESAME", "line 1 is not valid YAML: found undefined alias"),
        ("api-key: !SESAME", "line 1 is not valid YAML"),
        ("api-key: 2026-13-45", "Put it in quotes"),
        ('also: \'{"model": "b", "hf-token": "SESAME"\'', "not a JSON object"),
    ],
)
def test_mistake_is_named_and_the_secret_is_not(gather, text, words):
    assert words in complaint(gather, text)


@pytest.mark.parametrize(
    "text",
    ["named-api-key: {web: 0123}", "<<: {named-api-key: {web: 0123}}", "named-api-key: $PAIR"],
)
def test_named_key_is_not_read_as_a_number(gather, text):
    assert gather(text, environ={"PAIR": "web=0123"})["named_api_key"] == [("web", "0123")]


def test_hub_token_is_expanded_and_checked_for_every_model(gather, monkeypatch):
    def tokens(*arguments):
        return [options.hf_token for options in model_options(gather(*arguments))]

    monkeypatch.setenv("WEB_KEY", "the-secret")
    assert tokens("", ["--hf-token", "$WEB_KEY", "--also", "b"]) == ["the-secret"] * 2
    assert tokens("models: [{model: b, hf-token: $WEB_KEY}]") == [None, "the-secret"]
    assert tokens("hf-token: ' '") == [None]
    entry = json.dumps({"model": "b", "hf-token": "SESAME\nSESAME"})
    assert "--hf-token" in complaint(tokens, "", ["--also", entry])
    assert "--hf-token" in complaint(Model, "org/m", hf_token="$(TOKEN)")


def test_upstream_key_that_nothing_filled_in_stops_the_start(monkeypatch):
    options = ModelOptions("m", "remote", base_url="http://127.0.0.1:1", upstream_key_env="THEIRS")
    monkeypatch.setenv("THEIRS", "$(THEIR_KEY)")
    assert "THEIRS: the key holds the name of a variable" in complaint(
        check_remote_options, options
    )
