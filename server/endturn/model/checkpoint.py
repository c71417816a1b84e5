"""Load everything that endturn knows about a checkpoint before its weights load."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers  # Importing its classes by name would load torch.
from pydantic import ValidationError
from transformers import PreTrainedTokenizerBase

from endturn.core.errors import SetupError
from endturn.core.params import GenerationParams
from endturn.core.request import Task
from endturn.model.chat.python_template import PythonTemplate
from endturn.model.chat.template import ChatTemplate
from endturn.model.end_tokens import (
    EndToken,
    adjust_end_tokens,
    collect_end_strings,
    collect_end_tokens,
)
from endturn.model.files import (
    MODEL_FILES,
    TOKENIZER_FILES,
    Source,
    fetch_gguf,
    fetch_small_files,
    read_json,
)
from endturn.model.fim import FimFormat, find_fim
from endturn.model.formats.detect import detect_format
from endturn.model.formats.output import OutputFormat
from endturn.model.gguf import Gguf, build_tokenizer, read_gguf
from endturn.model.heads import Head, read_head
from endturn.model.tokenizer.loading import (
    Tokenization,
    load_added_tokens,
    load_tokenizer,
    needs_own_code,
)

log = logging.getLogger(__name__)

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len")
_SAMPLING_KEYS = (
    "max_new_tokens",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "no_repeat_ngram_size",
)


@dataclass(frozen=True, slots=True)
class Overrides:
    """The operator's settings that replace what the checkpoint says."""

    tokenizer: Source | None = None
    chat_template: str | None = None
    add_stop_tokens: tuple[str, ...] = ()
    remove_stop_tokens: tuple[str, ...] = ()
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    content_format: str = "auto"
    open_mode: Callable[[Path, Mapping[str, Any]], Tokenization | None] | None = None
    """Given the tokenizer's folder and config.json, opens a tokenizer that only vLLM can read."""
    fallback_template: Callable[[Mapping[str, Any]], str | None] | None = None
    """Given config.json, finds a chat template for a checkpoint that has none."""
    allow_partial: bool = False
    """Accept a tokenizer whose code is not allowed to run, because nothing will be tokenized."""
    any_task: bool = False
    """Accept a checkpoint for a task that only vLLM runs."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A model's configs, tokenizer and template, with what was derived from them."""

    source: Source
    folder: Path
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    tokenizer: PreTrainedTokenizerBase
    template: ChatTemplate | None
    end_tokens: tuple[EndToken, ...]
    sampling_defaults: Mapping[str, Any]
    vocab_size: int
    context_length: int | None
    format: OutputFormat
    head: Head | None
    gguf: Gguf | None = None
    tokenizer_mode: str = "hf"
    is_partial: bool = False
    """The tokenizer knows only its added tokens: see `Overrides.allow_partial`."""
    end_strings: tuple[str, ...] = ()
    """The texts that end a chat turn, if the template has no token for that."""
    fim: FimFormat | None = None

    @property
    def task(self) -> Task:
        return self.head.task if self.head else "generate"

    def check_context(self, wanted: int) -> int:
        if (trained := self.context_length) and wanted > trained:
            raise SetupError(
                f"--max-model-len {wanted} is above this model's context of {trained}."
            )
        return wanted


def load_checkpoint(source: Source, overrides: Overrides | None = None) -> Checkpoint:
    overrides = overrides or Overrides()
    contents = (_read_file if source.is_gguf else _read_folder)(source, overrides)
    config, generation_config = contents.config, contents.generation_config
    tokenizer, head = contents.tokenization.tokenizer, contents.head
    text_config = _text_config(config)
    if overrides.fallback_template and not (tokenizer.chat_template or head or contents.gguf):
        tokenizer.chat_template = overrides.fallback_template(config)
    template = _load_template(contents.tokenization, overrides)
    vocab_size = text_config.get("vocab_size") or len(tokenizer)
    stated_lengths = [head.max_tokens if head else None, *map(text_config.get, _CONTEXT_KEYS)]
    end_tokens = collect_end_tokens(tokenizer, template, config, generation_config, vocab_size)
    return Checkpoint(
        source=source,
        folder=contents.folder,
        config=config,
        generation_config=generation_config,
        tokenizer=tokenizer,
        template=template,
        end_tokens=adjust_end_tokens(
            end_tokens,
            tokenizer,
            vocab_size,
            add=overrides.add_stop_tokens,
            remove=overrides.remove_stop_tokens,
        ),
        sampling_defaults=sampling_defaults(generation_config),
        vocab_size=vocab_size,
        context_length=next(filter(None, stated_lengths), None),
        format=detect_format(
            template,
            tokenizer,
            [token.text for token in end_tokens],
            tool_parser=overrides.tool_call_parser,
            reasoning_parser=overrides.reasoning_parser,
        ),
        head=head,
        gguf=contents.gguf,
        tokenizer_mode=contents.tokenization.mode,
        is_partial=contents.tokenization.is_partial,
        end_strings=collect_end_strings(template, end_tokens),
        fim=None if head else find_fim(tokenizer.backend_tokenizer.get_vocab(), vocab_size),
    )


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sampling defaults that a generation_config.json asks for."""
    wanted = {key: generation_config[key] for key in _SAMPLING_KEYS if key in generation_config}
    if generation_config.get("do_sample") is False:
        wanted["temperature"] = 0
    defaults: dict[str, Any] = {}
    for key, value in wanted.items():
        try:
            defaults |= GenerationParams.model_validate({key: value}).model_dump(exclude_unset=True)
        except ValidationError:
            log.warning("generation_config.json: ignoring %s=%r, which is invalid.", key, value)
    return defaults


@dataclass(frozen=True, slots=True)
class _Contents:
    """What a folder and a GGUF file both provide."""

    folder: Path
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    tokenization: Tokenization
    head: Head | None = None
    gguf: Gguf | None = None


def _read_folder(source: Source, overrides: Overrides) -> _Contents:
    named = overrides.tokenizer
    folder = fetch_small_files(source, needed=MODEL_FILES + (() if named else TOKENIZER_FILES))
    config = read_json(folder / "config.json")
    if not config and not (folder / "params.json").is_file():
        raise SetupError(
            f"'{source.name}' has no config.json, so it is not a model checkpoint. "
            "For a GGUF model, give the file or repo:quant."
        )
    # vLLM would run a draft model's verifier, whose files were not read.
    if speculators := config.get("speculators_config"):
        verifier = speculators.get("verifier", {}).get("name_or_path") or "its verifier"
        raise SetupError(
            f"'{source.name}' is a draft model for speculative decoding. Serve {verifier}, "
            f"and add --speculative-config.model {source.name}."
        )
    generation_config = read_json(folder / "generation_config.json")
    # This comes first, because an image model has no tokenizer to load.
    head = read_head(folder, config, generation_config, any_task=overrides.any_task)
    files = fetch_small_files(named, needed=TOKENIZER_FILES) if named else folder
    if needs_own_code(files) and not source.trust_remote_code:
        tokenization = (
            load_added_tokens(files) if overrides.allow_partial else load_tokenizer(files, source)
        )
    else:
        from_vllm = overrides.open_mode(files, config) if overrides.open_mode else None
        tokenization = from_vllm or load_tokenizer(files, source)
    if not (settings := config or tokenization.config):
        raise SetupError(f"'{source.name}' has only a params.json, which needs the vllm extra.")
    return _Contents(folder, settings, generation_config, tokenization, head)


def _read_file(source: Source, overrides: Overrides) -> _Contents:
    gguf = read_gguf(fetch_gguf(source))
    if named := overrides.tokenizer:
        tokenization = load_tokenizer(fetch_small_files(named, needed=TOKENIZER_FILES), named)
    else:
        tokenization = Tokenization(build_tokenizer(gguf))
    tokenizer = tokenization.tokenizer
    tokenizer.chat_template = tokenizer.chat_template or gguf.chat_templates
    return _Contents(gguf.path.parent, gguf.config, gguf.generation_config, tokenization, gguf=gguf)


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the language model's settings, with its architecture's defaults filled in."""
    stated: Mapping[str, Any] = config.get("text_config") or config
    if stated.get("model_type") not in transformers.CONFIG_MAPPING:
        return stated
    architecture = transformers.CONFIG_MAPPING[stated["model_type"]]
    implied = {key: getattr(architecture, key, None) for key in ("vocab_size", *_CONTEXT_KEYS)}
    return {**implied, **stated}


def _load_template(tokenization: Tokenization, overrides: Overrides) -> ChatTemplate | None:
    tokenizer, mode, given = tokenization.tokenizer, tokenization.mode, overrides.chat_template
    if tokenization.renderer and not given:
        if overrides.content_format != "auto":
            log.warning("--chat-template-content-format does not apply: %s has no Jinja.", mode)
        return PythonTemplate(mode, tokenization.renderer, tokenizer.backend_tokenizer)
    if not (source := _read_template(given) if given else tokenizer.chat_template):
        return None
    named = source if isinstance(source, dict) else {"default": source}
    return ChatTemplate(
        named.get("default") or next(iter(named.values())),
        tokenizer.special_tokens_map,
        tool_source=named.get("tool_use"),
        content_format=overrides.content_format,
        # A tokenizer class that replaces Jinja would ignore the operator's template.
        apply=None if tokenization.renderer else tokenization.apply_template,
    )


def _read_template(argument: str) -> str:
    """Read --chat-template: a built-in name or, as in `vllm serve`, a path or the template."""
    if "{%" in argument or "{{" in argument:
        return argument
    shipped = {path.stem: path for path in (Path(__file__).parent / "templates").glob("*.jinja")}
    try:
        return shipped.get(argument, Path(argument).expanduser()).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"--chat-template: cannot read '{argument}': {error}") from None
