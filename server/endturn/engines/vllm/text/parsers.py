"""Use vLLM's tool and reasoning parsers for the formats that we do not parse ourselves."""

import json
import logging
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

from transformers import PreTrainedTokenizerBase
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.tool_parsers import ToolParserManager

from endturn.core.errors import SetupError, first_line
from endturn.model.formats.delegate import ParsedCalls, Step, Tools


def tool_names() -> frozenset[str]:
    return frozenset(ToolParserManager.list_registered())


def reasoning_names() -> frozenset[str]:
    return frozenset(ReasoningParserManager.list_registered())


class VllmParser:
    """vLLM's parser for the names given to `--tool-call-parser` and `--reasoning-parser`."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        tools: str | None = None,
        reasoning: str | None = None,
    ) -> None:
        # The parsers would log the model's output whenever they fail on it.
        for package in ("vllm.parser", "vllm.reasoning", "vllm.tool_parsers"):
            logging.getLogger(package).setLevel(logging.CRITICAL)
        try:
            # Each reply's parser asks for the whole vocabulary, so the tokenizer caches that.
            self._tokenizer = get_cached_tokenizer(tokenizer)
            self._class = ParserManager.get_parser(tools, reasoning, enable_auto_tools=True)
            self._sample = self._class(self._tokenizer)
        except Exception as error:  # Each parser fails in its own way.
            flags = {"--tool-call-parser": tools, "--reasoning-parser": reasoning}
            given = " with ".join(f"{flag} {name}" for flag, name in flags.items() if name)
            cause = error.__cause__ or error
            advice = "Install it" if isinstance(cause, ImportError) else "Name this model's parser"
            reason = first_line(cause).rstrip(".!")
            raise SetupError(
                f"{given}: vLLM cannot build this parser: {reason}. {advice}."
            ) from None

    def reasoning_markers(self) -> tuple[str, str] | None:
        parser = self._sample.reasoning_parser
        markers = parser and (parser.reasoning_start_str, parser.reasoning_end_str)
        return markers if markers and all(markers) else None

    def start(self, prompt_tail: str, tools: Tools, variables: Mapping[str, Any]) -> "_ReplyParser":
        request = _request(tools, "auto" if tools else "none", chat_template_kwargs=dict(variables))
        return _ReplyParser(self._class, self._tokenizer, request, prompt_tail)

    def calls_tag(self, tools: Tools, *, required: bool, parallel: bool) -> dict[str, Any] | None:
        """Return the parser's structural tag for calls to these tools, if it has one."""
        strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in tools]
        request = _request(strict, "required" if required else "auto", parallel_tool_calls=parallel)
        request = self._class(self._tokenizer, request.tools).adjust_request(request)
        tag = request.structured_outputs and request.structured_outputs.structural_tag
        return json.loads(tag)["format"] if tag else None


class _ReplyParser:
    """Parses one reply, as it streams (`step`) or once it is complete (`whole`)."""

    def __init__(self, factory: Any, tokenizer: Any, request: Any, prompt_tail: str) -> None:
        self._new = partial(factory, tokenizer, chat_template_kwargs=request.chat_template_kwargs)
        self._encode = partial(tokenizer.backend_tokenizer.encode, add_special_tokens=False)
        self._end_id = tokenizer.eos_token_id or 0
        self._request = request
        self._prompt_ids = self._encode(prompt_tail).ids
        self._streaming = self._new(request.tools)
        parts = filter(None, (self._streaming.reasoning_parser, self._streaming.tool_parser))
        # Given ids, such parsers miss a marker spelt in ordinary tokens, which a grammar allows.
        self._reads_text = all(part.engine_based_streaming for part in parts)

    def step(self, text: str, *, last: bool) -> Step:
        reasoning, content, calling = "", "", False
        for ids, piece in self._tokens(text):
            delta = self._streaming.parse_delta(
                piece, ids, self._request, self._prompt_ids, finished=last
            )
            if delta:
                reasoning += delta.reasoning or ""
                content += delta.content or ""
                calling |= bool(delta.tool_calls)
        return Step(reasoning, content, calling)

    def whole(self, text: str) -> tuple[str, ParsedCalls]:
        found = self._parse(text, self._request)
        # Given the tools, some parsers silently drop a call to any other tool.
        unchecked = self._parse(text, self._request.model_copy(update={"tools": None}))
        return unchecked if len(unchecked[1]) > len(found[1]) else found

    def _parse(self, text: str, request: Any) -> tuple[str, ParsedCalls]:
        parser = self._new(request.tools)
        parser.set_prompt_token_ids(self._prompt_ids)
        ids = self._encode(text).ids
        _, content, calls = parser.parse(
            text, request, enable_auto_tools=True, model_output_token_ids=ids
        )
        return content or "", [(call.name, call.arguments) for call in calls or ()]

    def _tokens(self, text: str) -> Iterable[tuple[list[int], str]]:
        """Split text into tokens, as older parsers need. Empty text stands for the end token."""
        if self._reads_text:
            return [([], text)]
        encoding = self._encode(text)
        ids = [[each] for each in encoding.ids or [self._end_id]]
        cuts = [0, *(end for _, end in encoding.offsets[:-1]), len(text)]
        return zip(ids, (text[start:end] for start, end in pairwise(cuts)), strict=True)


def _request(tools: Tools, tool_choice: str, **fields: Any) -> Any:
    return ChatCompletionRequest(
        messages=[], tools=list(tools) or None, tool_choice=tool_choice, **fields
    )
