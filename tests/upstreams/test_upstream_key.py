"""A key that the operator did not name goes to no third party. Nothing here opens a connection."""

import pytest

from endturn.launch.options import ModelOptions
from endturn.launch.upstreams import check_remote_options, upstream_key

KEYS = {"remote": "OPENAI_API_KEY", "anthropic": "ANTHROPIC_API_KEY"}


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    for engine, name in KEYS.items():
        monkeypatch.setenv(name, f"secret-of-{engine}")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/v1")
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)


@pytest.mark.parametrize(
    ("engine", "url"),
    [
        ("remote", "https://api.openai.com/v1"),
        ("remote", "https://EU.api.openai.com/v1"),
        ("remote", "https://gateway.example:443/other"),
        ("remote", "http://localhost:8001"),
        ("remote", "http://[::1]:8001"),
        ("anthropic", "http://127.0.0.1:8001"),
        ("anthropic", "https://api.anthropic.com"),
        ("anthropic", None),
    ],
)
def test_usual_key_goes_to_its_provider_its_paired_url_and_loopback(engine, url, caplog):
    options = ModelOptions("m", engine=engine, base_url=url)
    check_remote_options(options)
    assert (upstream_key(options), caplog.text) == (f"secret-of-{engine}", "")


@pytest.mark.parametrize(
    ("engine", "url"),
    [
        ("remote", "https://other.example/v1"),
        ("remote", "https://api.openai.com.example/v1"),
        ("remote", "https://api.openai.com:secret@other.example/v1"),
        ("remote", "http://api.openai.com/v1"),
        ("remote", "https://api.anthropic.com"),
        ("remote", "http://gateway.example/v1"),
        ("remote", "https://gateway.example:8443/v1"),
        ("remote", "http://localhost.example"),
        ("remote", "http://192.0.2.1:8001"),
        ("anthropic", "https://gateway.example"),
    ],
)
def test_key_goes_elsewhere_only_when_it_is_named(engine, url, caplog):
    options = ModelOptions("m", engine=engine, base_url=url)
    check_remote_options(options)
    assert upstream_key(options) == ""
    assert f"add --upstream-key-env {KEYS[engine]}." in caplog.text
    assert "secret" not in caplog.text

    named = ModelOptions("m", engine=engine, base_url=url, upstream_key_env=KEYS[engine])
    assert upstream_key(named) == f"secret-of-{engine}"
