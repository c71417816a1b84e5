import os

import pytest

from endturn.cli.main import Parser
from endturn.cli.serve import command as serve


@pytest.fixture
def dry_run(monkeypatch, capsys):
    """What the command prints. It runs in this process, so that vLLM is imported only once."""
    for name in [name for name in os.environ if name.startswith(("ENDTURN_", "VLLM_API_KEY"))]:
        monkeypatch.delenv(name)

    def run(*argv, **environ):
        with monkeypatch.context() as patch:
            for name, value in environ.items():
                patch.setenv(name, value)
            assert serve.run(["--dry-run", *map(str, argv)], Parser) == 0
        return capsys.readouterr().out

    return run
