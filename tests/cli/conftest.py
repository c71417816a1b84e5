import os

import pytest

from endturn.cli.main import run_with_settings


@pytest.fixture
def dry_run(monkeypatch, capsys):
    """What the command prints. It runs in this process, so that vLLM is imported only once."""
    for name in [name for name in os.environ if name.startswith(("ENDTURN_", "VLLM_API_KEY"))]:
        monkeypatch.delenv(name)

    def run(*argv, **environ):
        with monkeypatch.context() as patch:
            for name, value in environ.items():
                patch.setenv(name, value)
            assert run_with_settings("serve", ["--dry-run", *map(str, argv)]) == 0
        return capsys.readouterr().out

    return run
