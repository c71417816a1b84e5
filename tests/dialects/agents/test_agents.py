"""Real coding agents edit a file through a server on its default settings, by the docs' recipes."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.dialects.agents.reciter import write_reciter
from tests.dialects.responses.asking import call_text
from tests.support.server import QUIET, ROOT, Server

pytestmark = pytest.mark.slow

MODULES = Path(__file__).with_name("node_modules")
PAGE = (ROOT / "docs/start/clients.md").read_text()
WRONG, RIGHT = "Hello, wrold.\n", "Hello, world.\n"
DONE = "I have fixed the typo that was in the note."
PATCH = f"*** Begin Patch\n*** Update File: note.txt\n@@\n-{WRONG}+{RIGHT}*** End Patch\n"
LOOK = "Let me look at it.\n" + call_text("exec_command", cmd="cat note.txt")


def recipe(heading, language, server):
    [text, *_] = re.findall(f"```{language}\n(.*?)```", PAGE.partition(f"## {heading}\n")[2], re.S)
    return text.replace("http://127.0.0.1:8000", server.url)


@pytest.fixture
def project(tmp_path):
    if not MODULES.exists():
        pytest.skip("the agents are not installed; `make test-slow` does that")
    (folder := tmp_path / "project").mkdir()
    (folder / "note.txt").write_text(WRONG)
    return folder


def serve(project, name, turns):
    return Server(write_reciter(project.with_name("model"), turns), "--served-model-name", name)


def finish(command, project, server, turns):
    """Run the agent in its own home folder, without the developer's keys or settings."""
    path = f"{MODULES / '.bin'}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["sh", "-c", command],
        cwd=project,
        env={"PATH": path, "HOME": str(project.parent), **QUIET},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    outcome = result.returncode, result.stdout.strip(), (project / "note.txt").read_text()
    assert outcome == (0, DONE, RIGHT), result.stderr[-3000:]
    assert re.findall(r'"/v1/responses","status":(\d+)', server.log) == ["200"] * len(turns)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("smol", [call_text("exec_command", cmd=f"echo '{RIGHT.strip()}' > note.txt")]),
        ("gpt-5.5", [call_text("tool_search", query="x"), call_text("apply_patch", input=PATCH)]),
    ],
    ids=["function tools", "search and custom tools"],
)
def test_codex_edits_a_file(project, name, edit):
    turns = [LOOK, *edit, DONE]
    with serve(project, name, turns) as server:
        (home := project.with_name(".codex")).mkdir()
        (home / "config.toml").write_text(recipe("Codex CLI", "toml", server).replace("smol", name))
        subprocess.run(["git", "init", "-q", project], check=True)
        finish(recipe("Codex CLI", "sh", server), project, server, turns)


def test_vercel_ai_sdk_edits_a_file(project):
    # The remarks come back as references to stored items.
    turns = [
        "Let me look at it.\n" + call_text("read_note"),
        "Two letters are swapped.\n" + call_text("write_note", text=RIGHT),
        DONE,
    ]
    with serve(project, "smol", turns) as server:
        (project / "node_modules").symlink_to(MODULES)
        (project / "agent.mjs").write_text(recipe("Vercel AI SDK", "js", server))
        finish("node agent.mjs", project, server, turns)
