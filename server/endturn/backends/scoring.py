"""Serve a cross-encoder, which reads a query and a document together."""

import itertools
from collections.abc import Mapping
from typing import Any

from endturn.backends.base import PoolingOptions, Scores
from endturn.backends.pooling import PoolingBackend, choose_prompt, truncate
from endturn.core.concurrency import in_thread, stop_if_abandoned
from endturn.core.errors import RequestError, first_line
from endturn.core.objections import Objections
from endturn.core.request import Pairs
from endturn.engines.base import Encoded, PoolingEngine
from endturn.model.checkpoint import Checkpoint
from endturn.model.heads import Scorer


class ScoringBackend(PoolingBackend, Scores):
    """Scores pairs of texts, joined by the tokenizer's special tokens or by a template."""

    def __init__(self, checkpoint: Checkpoint, engine: PoolingEngine, truncate: int | None) -> None:
        super().__init__(checkpoint, engine, truncate)
        assert isinstance(checkpoint.head, Scorer)
        self._activation = checkpoint.head.activation
        self._has_types = "token_type_ids" in checkpoint.tokenizer.model_input_names
        template = checkpoint.template
        # A template without the role "query" is only left over from the chat model that the
        # reranker was trained from.
        self._template = template if template and template.names_role("query") else None

    async def score(
        self, pairs: Pairs, objections: Objections, options: PoolingOptions
    ) -> tuple[list[float], int]:
        known = self._template.variables if self._template else set()
        for name in pairs.variables.keys() - known:
            objections.reject_unless_warn(name, "this model has no template that takes it.")
        variables = {name: pairs.variables[name] for name in pairs.variables.keys() & known}
        prompt = choose_prompt(self._text, options, objections)
        batch = await in_thread(self._encode, pairs, prompt, variables, options)
        activation = float if options.use_activation is False else self._activation
        logits, tokens = await self._pool(batch, options, objections)
        return [activation(logit) for [logit] in logits], tokens

    def _encode(
        self, pairs: Pairs, prompt: str, variables: Mapping[str, Any], options: PoolingOptions
    ) -> list[Encoded]:
        """Tokenize each pair. The prompt precedes the query, or is a template's system message."""
        keep, side = self._kept_length(pairs.truncate_to), options.truncation_side
        frame = self._frames[options.add_special_tokens is not False]
        spared = len(self._prompt_ids(prompt))

        def tokens(prefix: str, text: str, most: int | None) -> list[int]:
            stop_if_abandoned()
            if self._template:
                return self._tokens("", self._codec.escape_control_tokens(text), keep, most, side)
            return self._tokens(prefix, text, keep, most, side)

        queries = [tokens(prompt, query, pairs.query_tokens) for query in pairs.queries]
        batch = []
        for query, text in zip(itertools.cycle(queries), pairs.documents):
            document = tokens("", text, pairs.document_tokens)
            if self._template:
                ids, types = self._rendered(prompt, query, document, keep, side, variables), None
            else:
                ids, types = frame.around(*_cut(query, document, keep - frame.size, side, spared))
            self._check("documents", ids)
            types = types if self._has_types else None
            batch.append(Encoded(ids, types, cache_salt=options.cache_salt))
        return batch

    def _rendered(
        self,
        prompt: str,
        query: list[int],
        document: list[int],
        keep: int,
        side: str,
        variables: Mapping[str, Any],
    ) -> list[int]:
        """Render a pair, truncating only the texts: the model scores at the template's end."""
        assert self._template
        codec = self._codec
        system = [{"role": "system", "content": prompt}] if prompt else []
        while True:
            messages = system + [
                {"role": role, "content": codec.decode(ids)}
                for role, ids in (("query", query), ("document", document))
            ]
            try:
                text = self._template.render(
                    codec.escape_messages(messages),
                    variables=codec.escape_control_tokens(dict(variables)),
                )
            except Exception as error:  # A template can raise anything.
                raise RequestError(None, f"The template failed: {first_line(error)}") from None
            ids = codec.encode_head(text, 3 * keep)
            room = len(query) + len(document) - (len(ids) - keep)
            if len(ids) <= keep or keep > self.context_length or room < 2:
                return ids
            query, document = _cut(query, document, room, side)


def _cut(
    query: list[int], document: list[int], room: int, side: str = "right", spared: int = 0
) -> tuple[list[int], list[int]]:
    """Truncate a pair to `room` tokens. The longer text goes first, as in sentence-transformers."""
    room = max(room, 2)
    shorter = min(len(query), len(document), room // 2)
    for_query = room - shorter if len(query) > len(document) else shorter
    return truncate(query, for_query, side, spared), truncate(document, room - for_query, side)
