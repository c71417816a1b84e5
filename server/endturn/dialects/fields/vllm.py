"""The fields of vLLM's requests that endturn lacks, each with its reason."""

from collections.abc import Mapping

from endturn.dialects.fields.lacking import Lacking, harmless

_RENDER = "it belongs to vLLM's /render routes. Use /tokenize."
_HARMONY = "conversations are sent and returned as items only."
_FLOATS = "vectors are little-endian float32."

LACKING: Mapping[str, Lacking] = {
    "chat_template": Lacking("a template is a program. Give it to the server's --chat-template."),
    "embed_dtype": Lacking(_FLOATS, "float32"),
    "enable_response_messages": Lacking(_HARMONY),
    "endianness": Lacking(_FLOATS, "native"),
    "logprob_token_ids": Lacking("only the likeliest tokens are scored. Use top_logprobs."),
    "media_io_kwargs": Lacking("endturn reads images itself, and takes no audio or video."),
    "mm_payload": harmless(_RENDER, "tensors"),
    "padding": Lacking("inputs are never padded.", "do_not_pad"),
    "previous_input_messages": Lacking(_HARMONY),
    "prompt_embeds": Lacking("a prompt is text or token ids."),
    "return_mm_kwargs": harmless(_RENDER, True),
    "return_prompt_text": Lacking("use return_token_ids, and /detokenize for their text."),
    "return_token_offsets": Lacking(_RENDER),
    "return_weight_versions": Lacking("the weights never change while endturn runs."),
    "routed_experts_prompt_start": Lacking("the experts' routing is not returned.", 0),
    "stream_interval": harmless("it is set for a whole server, with --stream-interval.", 1),
    "watermarking": Lacking(
        "it is set for a whole server, with --watermark-config.", on_by_default=True
    ),
}
