"""Every vLLM name that we use exists in the newest supported release, which no CPU here can run.

The official wheel's source is read, not imported. The installed build is checked by running it.
"""

import ast
import functools
import re
import subprocess
import sys
import zipfile

import pytest

from tests.support.server import ROOT

pytestmark = pytest.mark.slow

NEWEST = "vllm==0.35.0"
# The V1 runner is gone from that release, and so its processor is never loaded there.
OURS = [p for p in (ROOT / "server/endturn/engines/vllm").glob("*.py") if p.stem != "processor_v1"]
# What we call methods on, and where the type of each is defined.
RECEIVERS = {
    "llm": "vllm.v1.engine.async_llm",
    "_llm": "vllm.v1.engine.async_llm",
    "renderer": "vllm.renderers.base",
    "collector": "vllm.v1.engine.output_processor",
    "processor": "vllm.v1.engine.output_processor",
    "_processor": "vllm.v1.engine.output_processor",
    "state": "vllm.v1.engine.output_processor",
    "stats": "vllm.v1.metrics.stats",
    "core_output": "vllm.v1.engine",
    "output": "vllm.outputs",
    "completion": "vllm.outputs",
    "args": "vllm.engine.arg_utils",
    "model_config": "vllm.config.model",
    "config": "vllm.config.vllm",
    "launch": "vllm.v1.engine.utils",
    "sockets": "vllm.v1.engine.utils",
    "engine_manager": "vllm.v1.engine.utils",
    "coordinator": "vllm.v1.engine.coordinator",
    "manager": "vllm.v1.utils",
    "ctx": "vllm.v1.worker.gpu.sample.logits_processor.interface",
    "_states": "vllm.v1.worker.gpu.sample.logits_processor.interface",
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "--no-deps", "-d", folder, NEWEST], check=True
    )
    wheel = zipfile.ZipFile(next(folder.glob("*.whl")))

    @functools.cache
    def read(module):
        stem = module.replace(".", "/")
        [path] = {f"{stem}.py", f"{stem}/__init__.py"} & set(wheel.namelist())
        return ast.parse(wheel.read(path))

    return read


def find(source, module, name):
    """A name's definition with its base classes, following re-exports."""
    for node in source(module).body:
        if getattr(node, "name", None) == name:
            bases = {last_name(base) for base in getattr(node, "bases", ())}
            parents = [n for n in source(module).body if getattr(n, "name", "") in bases]
            return ast.Module([node, *parents], [])
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return find(source, f"{module}.{node.module}" if node.level else node.module, name)
    pytest.fail(f"{module} has no {name}")


def names_in(tree):
    """Whatever it defines: functions, parameters, fields and assigned attributes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "id", None) or getattr(node, "attr", None)


def last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


@pytest.mark.parametrize("path", OURS, ids=lambda path: path.name)
def test_names_and_arguments_exist(source, path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    owners = {name: source(module) for name, module in RECEIVERS.items()}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and re.match(r"vllm\b", node.module):
            owners |= {alias.name: find(source, node.module, alias.name) for alias in node.names}

    missing = []
    for node in nodes:
        if isinstance(node, ast.Attribute) and (owner := owners.get(last_name(node.value))):
            missing += {node.attr} - set(names_in(owner))
        if isinstance(node, ast.Call):
            name, callee = last_name(node.func), None
            if isinstance(node.func, ast.Name):
                callee = owners.get(name)
            elif owner := owners.get(last_name(getattr(node.func, "value", None))):
                methods = [n for n in ast.walk(owner) if getattr(n, "name", None) == name]
                callee = ast.Module(methods, [])
            if callee and name != "FlexibleArgumentParser":  # It takes argparse's arguments.
                missing += {k.arg for k in node.keywords if k.arg} - set(names_in(callee))
    assert missing == []
