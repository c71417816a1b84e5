"""What sentence-transformers does to a text before the model reads it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from endturn.errors import SetupError
from endturn.model.files import read_json


@dataclass(frozen=True, slots=True)
class TextSettings:
    """A checkpoint's prompts, and how its texts are tokenized."""

    prompts: Mapping[str, str]
    """The texts that can be put before an input, by name."""
    default_prompt: str
    do_lower_case: bool
    max_seq_length: int | None


def read_text_settings(folder: Path, config: Mapping[str, Any]) -> TextSettings:
    path = folder / "config_sentence_transformers.json"
    saved = read_json(path)
    # vLLM also takes the names of `input_type` from `task_instructions`.
    instructions = config.get("task_instructions")
    prompts = saved.get("prompts") or (instructions if isinstance(instructions, dict) else {})
    if not isinstance(prompts, dict) or not all(isinstance(t or "", str) for t in prompts.values()):
        raise SetupError(f"{path}: prompts must map each name to a text.")
    default = saved.get("default_prompt_name")
    # sentence-transformers gives every embedder a query and a document prompt, empty if unset.
    if default not in (None, "query", "document", *prompts):
        raise SetupError(
            f"{path}: default_prompt_name is '{default}', and no prompt has that name."
        )
    # Early releases named this file after the architecture. The usual name outranks the others.
    files = [folder / "sentence_bert_config.json", *sorted(folder.glob("sentence_*_config.json"))]
    module: Mapping[str, Any] = next(filter(None, map(read_json, files)), {})
    return TextSettings(
        prompts={name: text or "" for name, text in prompts.items()},
        default_prompt=prompts.get(default) or "",
        do_lower_case=bool(module.get("do_lower_case")),
        max_seq_length=module.get("max_seq_length"),
    )
