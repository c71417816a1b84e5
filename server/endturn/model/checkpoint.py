"""Everything that endturn knows about a checkpoint before its weights load."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers  # Its classes are named at their use, since most of them load torch.
from transformers import PreTrainedTokenizerBase

from endturn.errors import SetupError, first_line
from endturn.model.defaults import sampling_defaults
from endturn.model.end_tokens import EndToken, adjust_end_tokens, collect_end_tokens
from endturn.model.files import Source, fetch_gguf, fetch_small_files, read_json
from endturn.model.formats import OutputFormat, detect_format
from endturn.model.gguf import Gguf, build_tokenizer, read_gguf
from endturn.model.pooling import Pooling, read_pooling
from endturn.model.template import ChatTemplate

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len")


@dataclass(frozen=True, slots=True)
class Overrides:
    """Where the operator knows better than the checkpoint."""

    tokenizer: Source | None = None
    chat_template: str | None = None
    add_stop_tokens: tuple[str, ...] = ()
    remove_stop_tokens: tuple[str, ...] = ()
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None


@dataclass(frozen=True, slots=True)
class Checkpoint:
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
    pooling: Pooling | None
    """Set for an embedding model."""
    gguf: Gguf | None = None

    def check_context(self, wanted: int) -> int:
        if (trained := self.context_length) and wanted > trained:
            raise SetupError(
                f"--max-model-len {wanted} is above this model's context of {trained}."
            )
        return wanted


@dataclass(frozen=True, slots=True)
class _Contents:
    """What a folder and a GGUF file both provide."""

    folder: Path
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    tokenizer: PreTrainedTokenizerBase
    pooling: Pooling | None = None
    gguf: Gguf | None = None


def load_checkpoint(source: Source, overrides: Overrides | None = None) -> Checkpoint:
    overrides = overrides or Overrides()
    contents = (_read_file if source.is_gguf else _read_folder)(source, overrides.tokenizer)
    config, generation_config = contents.config, contents.generation_config
    tokenizer, pooling = contents.tokenizer, contents.pooling
    text_config = _text_config(config)
    template = _load_template(tokenizer, overrides.chat_template)
    vocab_size = text_config.get("vocab_size") or len(tokenizer)
    stated_lengths = [pooling.max_tokens if pooling else None, *map(text_config.get, _CONTEXT_KEYS)]
    return Checkpoint(
        source=source,
        folder=contents.folder,
        config=config,
        generation_config=generation_config,
        tokenizer=tokenizer,
        template=template,
        end_tokens=adjust_end_tokens(
            collect_end_tokens(tokenizer, template, config, generation_config, vocab_size),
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
            tool_parser=overrides.tool_call_parser,
            reasoning_parser=overrides.reasoning_parser,
        ),
        pooling=pooling,
        gguf=contents.gguf,
    )


def _read_folder(source: Source, tokenizer_source: Source | None) -> _Contents:
    folder = fetch_small_files(source)
    config = read_json(folder / "config.json")
    if not config:
        raise SetupError(
            f"'{source.name}' has no config.json, so it is not a model checkpoint. "
            "For a GGUF model, give the file or repo:quant."
        )
    generation_config = read_json(folder / "generation_config.json")
    tokenizer_folder = fetch_small_files(tokenizer_source) if tokenizer_source else folder
    tokenizer = _load_tokenizer(tokenizer_folder, source)
    return _Contents(folder, config, generation_config, tokenizer, read_pooling(folder))


def _read_file(source: Source, tokenizer_source: Source | None) -> _Contents:
    gguf = read_gguf(fetch_gguf(source))
    if tokenizer_source:
        tokenizer = _load_tokenizer(fetch_small_files(tokenizer_source), tokenizer_source)
    else:
        tokenizer = build_tokenizer(gguf)
    tokenizer.chat_template = tokenizer.chat_template or gguf.chat_templates
    return _Contents(gguf.path.parent, gguf.config, gguf.generation_config, tokenizer, gguf=gguf)


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's settings. A config.json may leave out its architecture's defaults."""
    stated: Mapping[str, Any] = config.get("text_config") or config
    if stated.get("model_type") not in transformers.CONFIG_MAPPING:
        return stated
    architecture = transformers.CONFIG_MAPPING[stated["model_type"]]
    implied = {key: getattr(architecture, key, None) for key in ("vocab_size", *_CONTEXT_KEYS)}
    return {**implied, **stated}


def _load_tokenizer(folder: Path, source: Source) -> PreTrainedTokenizerBase:
    # Without leave to run a checkpoint's own tokenizer class, tokenizer.json says all we need.
    has_own_class = "auto_map" in read_json(folder / "tokenizer_config.json")
    plain = has_own_class and (folder / "tokenizer.json").is_file()
    kind = transformers.PreTrainedTokenizerFast if plain else transformers.AutoTokenizer
    try:
        tokenizer = kind.from_pretrained(folder, trust_remote_code=source.trust_remote_code)
    except Exception as error:  # Each tokenizer class fails in its own way.
        raise SetupError(
            f"The tokenizer of '{source.name}' did not load: {first_line(error)}"
        ) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SetupError(
            f"'{source.name}' has no tokenizer.json. Name a copy that has one with --tokenizer."
        )
    if not tokenizer.chat_template:
        tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
    return tokenizer


def _load_template(tokenizer: PreTrainedTokenizerBase, override: str | None) -> ChatTemplate | None:
    source = _read_template(override) if override else tokenizer.chat_template
    if source and isinstance(source, dict):
        return ChatTemplate(
            source.get("default") or next(iter(source.values())),
            tokenizer.special_tokens_map,
            tool_source=source.get("tool_use"),
        )
    return ChatTemplate(source, tokenizer.special_tokens_map) if source else None


def _read_template(argument: str) -> str:
    """The flag holds one of our names or, as in `vllm serve`, a path or the template itself."""
    if "{%" in argument or "{{" in argument:
        return argument
    shipped = {path.stem: path for path in (Path(__file__).parent / "templates").glob("*.jinja")}
    try:
        return shipped.get(argument, Path(argument).expanduser()).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"--chat-template: cannot read '{argument}': {error}") from None
