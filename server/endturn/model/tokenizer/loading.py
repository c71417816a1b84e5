"""Load a checkpoint's tokenizer as a fast tokenizer, with any chat renderer that it brings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers  # Importing its classes by name would load torch.
from tokenizers import AddedToken, Tokenizer, models
from transformers import PreTrainedTokenizerBase

from endturn.core.errors import SetupError, first_line
from endturn.model.chat.python_template import Renderer
from endturn.model.files import Source, read_json
from endturn.model.tokenizer.conversion import from_own_class


@dataclass(frozen=True, slots=True)
class Tokenization:
    tokenizer: PreTrainedTokenizerBase
    mode: str = "hf"
    """The value of vLLM's --tokenizer-mode."""
    renderer: Renderer | None = None
    apply_template: Callable[..., str] | None = None
    """Set if the checkpoint's own class prepares the input of its Jinja template."""
    config: Mapping[str, Any] | None = None
    """The model's settings as vLLM read them, for a checkpoint with no config.json."""
    is_partial: bool = False
    """Only the added tokens are known, because the checkpoint's code was not run."""


def needs_own_code(folder: Path) -> bool:
    return _has_own_class(folder) and not (folder / "tokenizer.json").is_file()


def load_tokenizer(folder: Path, source: Source) -> Tokenization:
    if needs_own_code(folder) and not source.trust_remote_code:
        raise SetupError(
            f"The tokenizer of '{source.name}' is Python code of its own. "
            "Allow it to run with --trust-remote-code."
        )
    # If there is a tokenizer.json, the checkpoint's own class is not needed.
    plain = _has_own_class(folder) and not needs_own_code(folder)
    kind = transformers.PreTrainedTokenizerFast if plain else transformers.AutoTokenizer
    try:
        # With mistral-common installed, a tekken.json would otherwise win over tokenizer.json.
        tokenizer = kind.from_pretrained(
            folder, trust_remote_code=source.trust_remote_code, mistral_format=False
        )
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise SetupError(
            f"The tokenizer of '{source.name}' did not load: {first_line(error)}"
        ) from None
    tokenizer.chat_template = _with_processor_template(folder, tokenizer.chat_template)
    return as_fast(tokenizer)


def as_fast(original: PreTrainedTokenizerBase) -> Tokenization:
    if hasattr(original, "backend_tokenizer"):
        return Tokenization(original)
    prepares = type(original).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template
    return Tokenization(
        from_own_class(original), apply_template=original.apply_chat_template if prepares else None
    )


def load_added_tokens(folder: Path) -> Tokenization:
    """Build a partial tokenizer from tokenizer_config.json, enough to find the end tokens."""
    stated = read_json(folder / "tokenizer_config.json")
    added = {int(i): token for i, token in stated.get("added_tokens_decoder", {}).items()}
    backend = Tokenizer(models.BPE({token["content"]: i for i, token in added.items()}, []))
    backend.add_tokens(
        [AddedToken(t["content"], special=t.get("special", False)) for t in added.values()]
    )
    named = {}
    for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
        text = token.get("content") if isinstance(token := stated.get(name), dict) else token
        if text and backend.token_to_id(text) is not None:
            named[name] = text
    file = folder / "chat_template.jinja"
    template = file.read_text(encoding="utf-8") if file.is_file() else stated.get("chat_template")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_with_processor_template(folder, template), **named
    )
    return Tokenization(tokenizer, is_partial=True)


def _with_processor_template(folder: Path, own: Any) -> Any:
    """Prefer the processor's template, which renders images, to the tokenizer's `own`.

    As in vLLM, the tokenizer's template is kept for chats with tools, if it reads tools at all.
    """
    files = (folder / "processor_config.json", folder / "chat_template.json")
    theirs = next(filter(None, (read_json(file).get("chat_template") for file in files)), None)
    if not (own and theirs):
        return own or theirs
    # A text model that was cut from a vision model may have kept the file and no processor.
    if not isinstance(theirs, str) or not any(folder.glob("*processor_config.json")):
        return own
    if isinstance(own, list):  # This is how tokenizer_config.json stores several.
        own = {each["name"]: each["template"] for each in own}
    for_tools = own if isinstance(own, str) else own.get("tool_use") or own.get("default", "")
    if for_tools != theirs and "tools" in for_tools:
        return {"default": theirs, "tool_use": for_tools}
    return theirs


def _has_own_class(folder: Path) -> bool:
    return "auto_map" in read_json(folder / "tokenizer_config.json")
