"""Flags, variables and the config file."""

import pytest

from endturn.cli.config.sources import gather_settings
from endturn.cli.main import Parser
from endturn.cli.serve import command as serve
from endturn.core.errors import SetupError


@pytest.fixture
def settings(tmp_path):
    def gather(text="", *argv, encoding="utf-8", **environ):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        parser = Parser(allow_abbrev=False)
        serve.add_arguments(parser)
        found = gather_settings(parser, [*argv, "--config", str(tmp_path / "c.yaml")], environ)
        return {
            name: value
            for name, value in found.items()
            if name not in ("config", "overridden") and value != []
        }

    return gather


def test_flag_beats_variable_which_beats_file(settings):
    text = "model: a\nhost: file\nport: 1\napi-key: [x, y]\nstall-timeout: 5"
    got = settings(
        text, "b", "--host", "flag", ENDTURN_HOST="env", ENDTURN_PORT="2", ENDTURN_API_KEY="k,l"
    )
    assert got == {
        "model": "b",
        "host": "flag",
        "port": 2,
        "api_key": ["k", "l"],
        "stall_timeout": 5,
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_as_people_save_it(settings, encoding):
    text = "# mine\r\nPort: '9000'\r\n--max_body_bytes: 8 MiB\r\n"
    text += "trust-remote-code: yes\r\nrevision:\r\n"
    expected = {"port": 9000, "max_body_bytes": 8 * 2**20, "trust_remote_code": True}
    assert settings(text, encoding=encoding) == expected


def test_vllms_keys_pass_through_with_flags_last(settings):
    text = "tensor-parallel-size: 2\nenforce_eager: true\n"
    text += "enable-prefix-caching: false\nhf-overrides: {a: 1}"
    assert settings(text, "--seed", "1")["engine_flags"] == [
        *("--tensor-parallel-size", "2", "--enforce-eager", "--no-enable-prefix-caching"),
        *("--hf-overrides", '{"a": 1}', "--seed", "1"),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: eighty", "port: 'eighty' is not a port"),
        ("port: 1\nPORT: 2", "'port' is set twice"),
        ("port: [1, 2]", "takes one value"),
        ("port = 1", "flag-name: value"),
        ("a: b: c", "line 1"),
        ("max-messages: 1,000", "not a positive count"),
    ],
)
def test_mistake_in_the_file_is_named(settings, text, words):
    with pytest.raises(SetupError, match=words):
        settings(text)


def test_key_that_looks_like_a_number_stays_as_typed(settings):
    assert settings("api-key: 0123\nrevision: 1.10") == {"api_key": ["0123"], "revision": "1.10"}


def test_unknown_variable_is_named_unless_kubernetes_set_it(settings):
    assert settings(ENDTURN_PORT="tcp://127.0.0.1:80", ENDTURN_SERVICE_HOST="x") == {}
    with pytest.raises(SetupError, match=r"ENDTURN_APIKEY .* Did you mean 'ENDTURN_API_KEY'"):
        settings(ENDTURN_APIKEY="k")


def test_vllms_key_is_one_key_and_ours_win(settings):
    assert settings(VLLM_API_KEY="a,b") == {"api_key": ["a,b"]}
    for text, argv, environ in (
        ("api-key: ours", [], {}),
        ("", ["--api-key", "ours"], {}),
        ("", [], {"ENDTURN_API_KEY": "ours"}),
    ):
        assert settings(text, *argv, **environ, VLLM_API_KEY="theirs") == {"api_key": ["ours"]}


def test_vllms_limits_become_ours_and_the_lowest_holds(settings):
    environ = {"VLLM_MAX_N_SEQUENCES": "8", "VLLM_MAX_COMPLETION_PROMPTS": "4"}
    environ |= {"VLLM_MAX_MEDIA_DOWNLOAD_SIZE_MB": "2", "VLLM_MAX_STOP_STRINGS": "1"}
    assert settings("max-stop-strings: 9", **environ) == {
        "max_sequences_per_request": 4,
        **dict.fromkeys(("max_image_bytes", "max_chat_audio_bytes", "max_video_bytes"), 2 * 2**20),
        "max_stop_strings": 9,
    }


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_API_KEY", ""),
        ("VLLM_API_KEY", " "),
        ("VLLM_API_KEY", "$(KEY)"),
        ("VLLM_MAX_N_SEQUENCES", "many"),
        ("VLLM_MAX_STOP_TOKEN_IDS", "8"),
        ("VLLM_MEDIA_CONNECTOR", "vetted"),
    ],
)
def test_guard_of_vllms_that_cannot_be_kept_stops_the_start(settings, name, value):
    with pytest.raises(SetupError, match=name):
        settings(**{name: value})


def test_limit_of_vllms_that_is_looser_than_a_fixed_one_is_a_warning(settings):
    [warning] = settings(VLLM_MAX_STOP_TOKEN_IDS="256")["warnings"]
    assert warning.startswith("VLLM_MAX_STOP_TOKEN_IDS has no effect")


def test_vllms_level_for_logging_bodies_is_a_warning_unless_it_is_the_default(settings):
    [warning] = settings(VLLM_REQUEST_BODY_LOG_LEVEL="INFO")["warnings"]
    assert warning.startswith("VLLM_REQUEST_BODY_LOG_LEVEL has no effect")
    assert "warnings" not in settings(VLLM_REQUEST_BODY_LOG_LEVEL="DEBUG")


@pytest.mark.parametrize(
    "value", ["", "''", "~", "[]", "[a, null]", "[a, ' ']", "{}", "${EMPTY}", "${UNSET}", "$UNSET"]
)
@pytest.mark.parametrize("name", ["api-key", "API_KEY"])
def test_key_that_is_given_but_empty_stops_the_start(settings, name, value):
    with pytest.raises(SetupError, match=name):
        settings(f"{name}: {value}", EMPTY="")


@pytest.mark.parametrize("key", ["0123", "1e3", "1_0", "1:30", "2026-01-01"])
def test_key_is_what_was_typed(settings, key):
    assert settings(f"api-key: {key}") == {"api_key": [key]}


def test_variables_are_filled_in(settings):
    text = "api-key: ['${A}', $B]\nport: ${PORT:-9}\nenforce-eager: ${ON}\nmodel: ${A}/m\n"
    text += "sampling-defaults: {stop: ['${A}', 'US$ 5']}"
    assert settings(text, A="a", B="b", ON="true") == {
        "api_key": ["a", "b"],
        "port": 9,
        "model": "a/m",
        "sampling_defaults": {"stop": ["a", "US$ 5"]},
        "engine_flags": ["--enforce-eager"],
    }


@pytest.mark.parametrize("text", ["", "model: other"])
@pytest.mark.parametrize("keys", [["secret"], []])
@pytest.mark.parametrize("model", ["org/Model", "/models/m", "./m", "m.gguf", "org/repo:Q4_K_M"])
def test_model_never_becomes_a_key(settings, text, keys, model):
    with pytest.raises(SetupError, match="looks like a model"):
        settings(text, "--api-key", *keys, model)
    assert settings(text, f"--api-key={model}")["api_key"] == [model]


def test_broken_line_is_not_quoted(settings):
    with pytest.raises(SetupError, match="line 1 is not valid YAML") as refused:
        settings("api-key: SESAME: x")
    assert "SESAME" not in str(refused.value)
