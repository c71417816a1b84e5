"""vLLM's tokenizer modes: the tokenizers and chat renderers that it implements in Python."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerBase
from vllm.config import ModelConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.renderers import ChatParams
from vllm.renderers.hf import HfRenderer
from vllm.renderers.registry import RENDERER_REGISTRY
from vllm.tokenizers.registry import TokenizerRegistry, get_tokenizer, tokenizer_args_from_config
from vllm.utils.mistral import is_mistral_tokenizer

from endturn.core.conversation import MODALITIES
from endturn.core.errors import SetupError, did_you_mean, first_line
from endturn.engines.vllm.blanks import blank_part
from endturn.model.chat.adapt.apply import TemplateMessage
from endturn.model.chat.samples import user
from endturn.model.files import Source
from endturn.model.tokenizer.conversion import from_mistral
from endturn.model.tokenizer.loading import Tokenization, as_fast

# The engine's own limits are checked before a chat is rendered, so the renderer needs none.
_ANY_NUMBER = dict.fromkeys((*MODALITIES, "vision_chunk"), 2**20)


def open_mode(mode: str, model: Source, tokenizer: Source) -> Tokenization:
    """Return the tokenizer and renderer that `vllm serve --tokenizer-mode MODE` would use."""
    known = ["auto", *sorted(TokenizerRegistry.tokenizers)]
    if mode not in known:
        raise SetupError(
            f"--tokenizer-mode: this vLLM has no tokenizer for '{mode}'.{did_you_mean(mode, known)}"
            f" Its modes are {', '.join(known)}."
        )
    configure = partial(
        ModelConfig,
        model=_location(model),
        revision=model.revision,
        tokenizer=_location(tokenizer),
        tokenizer_revision=tokenizer.revision,
        tokenizer_mode=mode,
        trust_remote_code=model.trust_remote_code,
        hf_token=model.token,
    )
    try:
        config = configure(language_model_only=True)  # The renderer then loads no media processor.
        mode = tokenizer_args_from_config(config)[0]
        opened = _open(mode, config, tokenizer, configure)
        return replace(opened, mode=mode, config=config.hf_config.to_dict())
    except SetupError:
        raise
    except Exception as error:  # Each tokenizer and renderer fails in its own way.
        details = getattr(error, "errors", None)  # Pydantic's first line names no cause.
        cause = first_line(ValueError(details()[0]["msg"]) if details else error)
        raise SetupError(
            f"vLLM cannot open '{tokenizer.name}' with --tokenizer-mode {mode}: {cause} "
            "(With --tokenizer-mode hf, its tokenizer.json and Jinja template are used.)"
        ) from None


def _location(source: Source) -> str:
    # Our copy of a Hub model's small files will not do, since vLLM also reads the weights' names.
    return str(Path(source.name).expanduser()) if source.is_folder else source.name


def _open(
    mode: str, config: ModelConfig, source: Source, configure: Callable[..., ModelConfig]
) -> Tokenization:
    original = get_tokenizer(
        config.tokenizer,
        tokenizer_mode=mode,
        revision=source.revision,
        download_dir=source.cache_dir,
        trust_remote_code=source.trust_remote_code,
        **({"token": source.token} if source.token else {}),
    )
    if is_mistral_tokenizer(original):
        tokenization = Tokenization(from_mistral(original.tokenizer))
    elif isinstance(original, PreTrainedTokenizerBase):
        tokenization = as_fast(original)
    else:
        raise SetupError(f"--tokenizer-mode {mode}: endturn cannot convert this mode's tokenizer.")
    kind = RENDERER_REGISTRY.load_renderer_cls(mode)
    if issubclass(kind, HfRenderer):
        return tokenization
    # A whole VllmConfig would need the engine's hardware, and `inspect` must run without it.
    settings = SimpleNamespace(
        model_config=config, parallel_config=SimpleNamespace(_api_process_rank=0)
    )
    for_text = kind(settings, original)

    @cache
    def for_media() -> Any:
        if not config.is_multimodal_model:
            raise ValueError("this model takes only text.")
        renderer = copy.copy(for_text)
        renderer.model_config = configure(limit_mm_per_prompt=dict(_ANY_NUMBER))
        return renderer

    def render(
        messages: Sequence[TemplateMessage], arguments: Mapping[str, Any]
    ) -> str | list[int]:
        renderer = for_media() if any(map(_has_media, messages)) else for_text
        write = _render_mistral if is_mistral_tokenizer(original) else _render
        return write(renderer, messages, arguments)

    return replace(tokenization, renderer=render)


def _has_media(message: TemplateMessage) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(part["type"] in MODALITIES for part in content)


def _render(
    renderer: Any, messages: Sequence[TemplateMessage], arguments: Mapping[str, Any]
) -> str | list[int]:
    """Render a chat with the arguments of vLLM's own front end, since each can alter the prompt."""
    kwargs = dict(arguments)
    if tools := kwargs["tools"]:
        kwargs["tools"] = [_as_declared(tool["function"]) for tool in tools]
    if (effort := kwargs.get("reasoning_effort")) is not None:
        kwargs.setdefault("enable_thinking", effort != "none")
    kwargs["tokenize"] = is_mistral_tokenizer(renderer.tokenizer)
    params = ChatParams(chat_template_kwargs=kwargs, tool_choice="auto" if tools else None)
    _, prompt = renderer.render_messages([_as_sent(message) for message in messages], params)
    rendered: str | list[int] = prompt.get("prompt_token_ids") or prompt["prompt"]
    return rendered


def _as_declared(function: Mapping[str, Any]) -> Any:
    # The server made a missing description empty for Jinja templates. This undoes that.
    declared = {**function, "description": function.get("description") or None}
    return ChatCompletionToolsParam(function=declared).model_dump()


def _as_sent(message: TemplateMessage) -> TemplateMessage:
    """Return a copy of the message in OpenAI's form, since renderers edit what they are given."""
    sent = {key: message[key] for key in message.keys() - {"thinking", "reasoning_content"}}
    if _has_media(sent):
        sent["content"] = [
            blank_part(part["type"], part.get("size", ())) if part["type"] in MODALITIES else part
            for part in sent["content"]
        ]
    if "tool_calls" in sent:
        sent["tool_calls"] = [
            call | {"function": _with_text_arguments(call["function"])}
            for call in sent["tool_calls"]
        ]
    return sent


def _with_text_arguments(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {**function, "arguments": text}


def _render_mistral(
    renderer: Any, messages: Sequence[TemplateMessage], arguments: Mapping[str, Any]
) -> str | list[int]:
    from vllm.tokenizers.mistral import truncate_tool_call_ids

    request = SimpleNamespace(messages=[_as_sent(message) for message in messages])
    last = request.messages[-1]
    is_open = arguments["add_generation_prompt"] or arguments["continue_final_message"]
    is_answered = last["role"] == "assistant" and not is_open
    if is_answered:
        # mistral-common renders only what awaits a reply, so add a turn and cut it off again.
        request.messages += [
            {"role": "tool", "content": "-", "tool_call_id": c["id"], "name": c["function"]["name"]}
            for c in last.get("tool_calls", ())
        ] or [user("-")]
    truncate_tool_call_ids(request)
    ids = _render(renderer, request.messages, arguments)
    return (
        ids[: len(ids) - ids[::-1].index(renderer.tokenizer.eos_token_id)] if is_answered else ids
    )
