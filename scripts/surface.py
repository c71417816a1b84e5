"""List the public surface that programs may rely on. Run this to add new parts to the snapshot."""

import argparse
import dataclasses
import inspect
import json
from pathlib import Path
from types import SimpleNamespace

import endturn
from endturn.backends.models import Models
from endturn.cli.config.flags import SwitchOrUrl
from endturn.cli.main import build_parser
from endturn.core.chunk import ScoredToken, Token, ToolCall, Usage
from endturn.core.params.catalog import describe_parameters
from endturn.http.app import create_app
from endturn.http.settings import Limits, ServerSettings
from endturn.launch.options import ModelOptions

SNAPSHOT = Path(__file__).parents[1] / "tests/surface.json"


def current():
    facts = {**_parameters(), **_routes(), **_flags(), **_python()}
    return json.loads(json.dumps(dict(sorted(facts.items()))))


def _parameters():
    facts = {}
    for entry in describe_parameters():
        facts[f"parameter {entry['name']}"] = f"{entry['type']} = {json.dumps(entry['default'])}"
        facts |= {f"parameter {alias}": f"alias of {entry['name']}" for alias in entry["aliases"]}
    return facts


def _routes():
    # Only the served document describes the requests' bodies. `app.openapi()` leaves them out.
    models, scope = Models(), {"root_path": "", "endturn.context": None}
    state = SimpleNamespace(settings=ServerSettings(), models=models, models_for=lambda _: models)
    app = create_app(state)
    [route] = [each for each in app.routes if getattr(each, "path", None) == "/openapi.json"]
    document = json.loads(route.endpoint(SimpleNamespace(scope=scope)).body)
    known, facts = _parameters(), {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            facts[f"route {method.upper()} {path}"] = "served"
            if body := operation.get("requestBody"):
                [content] = body["content"].values()
                name = content["schema"]["$ref"].rpartition("/")[2]
                for field, schema in document["components"]["schemas"][name]["properties"].items():
                    if f"parameter {field}" not in known:
                        facts[f"field {path} {field}"] = _kinds(schema)
    return facts


def _kinds(schema):
    forms = schema.get("anyOf", [schema])
    kinds = {form.get("type", "object" if "$ref" in form else "any") for form in forms}
    return " or ".join(sorted(kinds - {"null"}))


def _flags():
    kinds = (Limits, ServerSettings, ModelOptions)
    defaults = {field.name: field.default for kind in kinds for field in dataclasses.fields(kind)}
    [commands] = [a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    facts = {}
    for command, parser in commands.choices.items():
        for action in parser._actions:
            default = defaults.get(action.dest) if command == "serve" else action.default
            is_stated = isinstance(default, int | float | str) and default != argparse.SUPPRESS
            kind = "switch" if action.nargs == 0 or isinstance(action, SwitchOrUrl) else "value"
            for flag in action.option_strings:
                facts[f"flag {command} {flag}"] = f"{kind} = {default}" if is_stated else kind
    return facts


def _python():
    facts = {}
    for name in endturn.__all__:
        value = getattr(endturn, name)
        facts[f"python {name}"] = "class" if inspect.isclass(value) else type(value).__name__
        if dataclasses.is_dataclass(value):
            facts |= {f"python {name}.{f.name}": "field" for f in dataclasses.fields(value)}
    # Callers of `Model` read these fields, though they never import the classes.
    facts |= {f"python Usage.{f.name}": "field" for f in dataclasses.fields(Usage)}
    for kind in (ToolCall, ScoredToken, Token):
        facts |= {f"python {kind.__name__}.{n}": f"field {i}" for i, n in enumerate(kind._fields)}
    for name, _ in inspect.getmembers(endturn.Answer, lambda member: isinstance(member, property)):
        facts[f"python Answer.{name}"] = "property"
    error = endturn.RequestError("param", "reason")
    for name in ("param", "reason", "code", "status"):
        facts[f"python RequestError.{name}"] = type(getattr(error, name)).__name__
    for name, method in inspect.getmembers(endturn.Model, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            for argument in inspect.signature(method).parameters.values():
                default = "" if argument.default is argument.empty else f" = {argument.default!r}"
                facts[f"python Model.{name}({argument.name})"] = argument.kind.description + default
    return facts


if __name__ == "__main__":
    # Existing entries are kept as they are, so a removal or a change goes on failing the test.
    kept = json.loads(SNAPSHOT.read_bytes())
    SNAPSHOT.write_text(json.dumps(current() | kept, indent=0, sort_keys=True) + "\n")
