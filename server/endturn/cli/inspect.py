"""Show a checkpoint's stop tokens and defaults, without reading its weights."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from endturn.cli.config.flags import add_flags, by_subject
from endturn.core.options import pick
from endturn.launch.options import CHECKPOINT, MODEL_OPTIONS, ModelOptions

if TYPE_CHECKING:
    from endturn.model.fim import FimFormat
    from endturn.model.formats.output import OutputFormat


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument(
        "model", metavar="MODEL", help="a Hub name, a folder, a .gguf file or repo:quant"
    )
    parser.add_argument("--json", action="store_true", default=False, help="print JSON")
    add_flags(parser, by_subject(MODEL_OPTIONS)[CHECKPOINT])


def run(args: argparse.Namespace) -> int:
    from endturn.cli.summary import defaults_line, format_rows, stop_token_lines, table
    from endturn.launch.checkpoint import open_checkpoint
    from endturn.model.chat.adapt.probe import find_rules
    from endturn.model.chat.prefix import prefix_losses
    from endturn.model.chat.python_template import PythonTemplate
    from endturn.model.chat.reasoning_controls import ReasoningControls
    from endturn.model.end_tokens import corrected_eos_ids

    options = ModelOptions(**pick(vars(args), ModelOptions))
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout, and a checkpoint's code may print.
        checkpoint = open_checkpoint(options, allow_partial=True)
    if checkpoint.is_partial:
        print(
            "The checkpoint's own tokenizer was not run, so what it adds to the template is "
            "missing here. --trust-remote-code runs it.",
            file=sys.stderr,
        )
    correction = corrected_eos_ids(checkpoint.end_tokens, checkpoint.generation_config)
    format, fim = checkpoint.format, checkpoint.fim
    needs, controls, losses = {}, {}, {}
    if chat_template := checkpoint.template:
        rules = find_rules(chat_template, {})
        needs, controls = rules.describe(), ReasoningControls(chat_template, {}).describe()
        losses = prefix_losses(chat_template, rules, format)
    if args.json:
        report = {
            "model": args.model,
            "task": checkpoint.task,
            "stop_tokens": [asdict(token) for token in checkpoint.end_tokens],
            "stop_strings": checkpoint.end_strings,
            "corrected_eos_token_id": correction,
            "sampling_defaults": checkpoint.sampling_defaults,
            "context_length": checkpoint.context_length,
            "has_chat_template": checkpoint.template is not None,
            "tokenizer_mode": None if checkpoint.is_partial else checkpoint.tokenizer_mode,
            "adaptations": needs,
            "thinking_controls": controls,
            "prefix_losses": losses,
            "tool_format": format.tools and format.tools.name,
            "reasoning_format": format.reasoning and format.reasoning.name,
            "formats": _formats(format),
            "fim": fim and asdict(fim),
        }
        print(json.dumps(report, indent=2))
        return 0

    template = "yes" if checkpoint.template else "none"
    if isinstance(checkpoint.template, PythonTemplate):
        template = f"vLLM's {checkpoint.tokenizer_mode} renderer"
    rows: dict[str, str | list[str]] = {
        "Model": args.model,
        "Context length": str(checkpoint.context_length or "not stated"),
        "Chat template": template,
        "Stop tokens": stop_token_lines(checkpoint.end_tokens),
        "Stop strings": [f"{text!r} from chat_template" for text in checkpoint.end_strings],
        "Sampling defaults": defaults_line(checkpoint.sampling_defaults),
        **format_rows(format),
        "Fill in the middle": _fim_lines(fim) if fim else "none",
        "Thinking controls": [f"{kind}: {name}" for kind, name in controls.items()] or "none",
        "Adaptations": [f"{rule}: {meaning}" for rule, meaning in needs.items()] or "none",
        "Prefix losses": [f"{cause}: {meaning}" for cause, meaning in losses.items()] or "none",
    }
    if checkpoint.head:
        rows = {name: rows[name] for name in ("Model", "Context length")}
        rows["Task"] = checkpoint.task
    print(table(rows))
    if correction and not checkpoint.head:
        and_convert = " and convert the checkpoint again" if checkpoint.gguf else ""
        print(
            "\nThe configs miss a stop token, so other servers may run past the end of a turn."
            f"\nTo fix that, put this in generation_config.json{and_convert}:"
            f'\n\n  "eos_token_id": {correction}'
        )
    return 0


def _fim_lines(fim: "FimFormat") -> list[str]:
    return [fim.sketch(), f"also stops at {' '.join(token.text for token in fim.stop_tokens)}"]


def _formats(format: "OutputFormat") -> dict[str, Any]:
    """Return the formats as data, each with its source."""
    tools = format.tools and {
        "source": format.tools.source,
        "spellings": [
            asdict(each) | {"style": type(each.arguments).__name__.lower()}
            for each in getattr(format.tools, "syntaxes", ())
        ],
    }
    reasoning = format.reasoning and asdict(format.reasoning)
    return {"tools": tools, "reasoning": reasoning, "answer": asdict(format.framing)}
