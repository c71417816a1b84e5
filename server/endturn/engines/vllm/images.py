"""The text by which vLLM's processor finds an image's place in a prompt."""

from vllm.config import ModelConfig

from endturn.errors import RequestError, first_line


def image_placeholder(model: ModelConfig, number: int) -> str:
    """Ask the model's class. It has no placeholder if its processor inserts the images itself."""
    from vllm.model_executor.model_loader import get_model_cls  # It takes seconds to import.

    try:
        return get_model_cls(model).get_placeholder_str("image", number) or ""
    except ValueError as error:  # The model takes other media only.
        reason = f"the model cannot take these images: {first_line(error)}"
        raise RequestError("messages", reason, code="invalid_image") from None
