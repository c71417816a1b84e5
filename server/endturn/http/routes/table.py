"""The routes that run a model, with the body that each takes.

The app and batches both read this.
"""

from endturn.dialects.audio import TranscriptionBody, TranslationBody
from endturn.dialects.base import Body, GenerationBody
from endturn.dialects.chat.body import ChatBatchBody, ChatBody
from endturn.dialects.completions import CompletionBody
from endturn.dialects.messages.body import MessagesBody
from endturn.dialects.pooling import EmbeddingBody, RerankBody, ScoreBody
from endturn.dialects.responses.body import ResponsesBody
from endturn.dialects.responses.compact import CompactBody
from endturn.dialects.tokens import DetokenizeBody, TokenizeBody
from endturn.http.routes import tokens
from endturn.http.routes.generate import explain
from endturn.http.routes.json_route import Handler
from endturn.http.routes.pooling import embed, score

DIALECTS: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/chat/completions/batch": ChatBatchBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/responses/compact": CompactBody,
    "/v1/messages": MessagesBody,
}
_POOLING: dict[str, tuple[type[Body], Handler]] = {
    "/v1/embeddings": (EmbeddingBody, embed),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), (RerankBody, score)),
    **dict.fromkeys(("/score", "/v1/score"), (ScoreBody, score)),
}
QUERIES: dict[str, tuple[type[Body], Handler]] = {
    **_POOLING,
    "/v1/messages/count_tokens": (MessagesBody, tokens.count_tokens),
    "/v1/responses/input_tokens": (ResponsesBody, tokens.count_input_tokens),
    "/v1/chat/completions/explain": (ChatBody, explain),
    "/v1/responses/explain": (ResponsesBody, explain),
    "/v1/messages/explain": (MessagesBody, explain),
    "/tokenize": (TokenizeBody, tokens.tokenize),
    "/detokenize": (DetokenizeBody, tokens.detokenize),
}
AUDIO = {"/v1/audio/transcriptions": TranscriptionBody, "/v1/audio/translations": TranslationBody}
IN_BATCHES: dict[str, type[Body]] = {
    **{k: shape for k, shape in DIALECTS.items() if shape is not ChatBatchBody},
    **{k: shape for k, (shape, _) in _POOLING.items()},
}
