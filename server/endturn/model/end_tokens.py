"""Collect a model's end tokens from its tokenizer, its configs and its chat template."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from endturn.core.errors import SetupError
from endturn.model.chat.template import ChatTemplate
from endturn.model.chat.turn_ends import find_end_strings, find_turn_ends


@dataclass(frozen=True, slots=True)
class EndToken:
    id: int
    text: str
    sources: tuple[str, ...]


def collect_end_tokens(
    tokenizer: PreTrainedTokenizerBase,
    template: ChatTemplate | None,
    config: Mapping[str, Any],
    generation_config: Mapping[str, Any],
    vocab_size: int,
) -> tuple[EndToken, ...]:
    added: dict[str, int] = tokenizer.get_added_vocab()
    by_source = {
        "tokenizer": _as_list(tokenizer.eos_token_id),
        "generation_config": _eos_ids(generation_config),
        "config": _eos_ids(config) + _eos_ids(config.get("text_config") or {}),
        "chat_template": [added[t] for t in find_turn_ends(template, added)] if template else [],
    }
    # An id that the model cannot produce would make vLLM refuse every request.
    ids = {i for listed in by_source.values() for i in listed if 0 <= i < vocab_size}
    return tuple(
        EndToken(
            token_id,
            tokenizer.convert_ids_to_tokens(token_id) or "",
            tuple(source for source, listed in by_source.items() if token_id in listed),
        )
        for token_id in sorted(ids)
    )


def collect_end_strings(
    template: ChatTemplate | None, tokens: tuple[EndToken, ...]
) -> tuple[str, ...]:
    """Return the texts that end a chat turn, or none if the template ends it with a token."""
    if template is None or any("chat_template" in token.sources for token in tokens):
        return ()
    return find_end_strings(template)


def adjust_end_tokens(
    tokens: tuple[EndToken, ...],
    tokenizer: PreTrainedTokenizerBase,
    vocab_size: int,
    *,
    add: tuple[str, ...],
    remove: tuple[str, ...],
) -> tuple[EndToken, ...]:
    """Apply --add-stop-token and --remove-stop-token, each of which is a token's id or text."""

    def look_up(flag: str, given: str) -> int:
        backend = tokenizer.backend_tokenizer
        token_id = int(given) if given.isdecimal() else backend.token_to_id(given)
        if token_id is None or token_id >= vocab_size:
            raise SetupError(f"{flag}: '{given}' is not a token of this model.")
        return token_id

    by_id = {token.id: token for token in tokens}
    for given in add:
        token_id = look_up("--add-stop-token", given)
        text = tokenizer.convert_ids_to_tokens(token_id) or ""
        by_id.setdefault(token_id, EndToken(token_id, text, ("flag",)))
    for given in remove:
        if by_id.pop(look_up("--remove-stop-token", given), None) is None:
            raise SetupError(f"--remove-stop-token: '{given}' is not a stop token.")
    return tuple(by_id.values())


def corrected_eos_ids(
    tokens: tuple[EndToken, ...], generation_config: Mapping[str, Any]
) -> list[int] | None:
    """Return the ids that generation_config.json should list, if other servers would miss one."""
    # Other servers read the tokenizer and that file, and config.json only if that file is absent.
    read = {"tokenizer", "generation_config" if generation_config else "config"}
    complete = all(read.intersection(token.sources) for token in tokens)
    return None if complete else [token.id for token in tokens]


def _eos_ids(config: Mapping[str, Any]) -> list[int]:
    return _as_list(config.get("eos_token_id"))


def _as_list(ids: object) -> list[int]:
    return [i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int)]
