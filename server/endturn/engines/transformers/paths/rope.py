"""Whether a token's rotary position embedding depends on the length of its sequence."""

from typing import Any

from transformers import PreTrainedModel

# "dynamic" rescales only past max_position_embeddings, where the served context ends.
_FIXED = {"default", "dynamic", "linear", "llama3", "proportional", "yarn"}


def varying_rope_types(model: PreTrainedModel) -> set[str]:
    """Those that depend on it, and those that are unknown here."""
    return {rope.get("rope_type", "default") for rope in _parameters(model)} - _FIXED


def rope_switches(model: PreTrainedModel) -> set[int]:
    """The lengths past which every token, however early, is rotated by other frequencies."""
    longropes = [rope for rope in _parameters(model) if rope.get("rope_type") == "longrope"]
    return {rope["original_max_position_embeddings"] for rope in longropes}


def _parameters(model: PreTrainedModel) -> list[dict[str, Any]]:
    """A config has one set, or one for each type of layer."""
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return [value for value in parameters.values() if isinstance(value, dict)] or [parameters]
