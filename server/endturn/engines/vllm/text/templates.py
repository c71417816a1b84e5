"""The chat templates that vLLM ships for checkpoints that were published without one."""

from vllm.transformers_utils.chat_templates import get_chat_template_fallback_path


def read_fallback(model_type: str, tokenizer_name: str) -> str | None:
    path = get_chat_template_fallback_path(model_type, tokenizer_name)
    return path.read_text(encoding="utf-8") if path else None
