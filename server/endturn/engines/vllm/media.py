"""Which media a model takes on vLLM, and the form in which vLLM's processors want them."""

import inspect
import logging
from collections.abc import Mapping
from fractions import Fraction
from functools import partial
from typing import Any

from vllm.config import ModelConfig
from vllm.renderers import BaseRenderer

from endturn.core.conversation import MODALITIES, Modality
from endturn.engines.media import (
    NO_MEDIA,
    Decoded,
    DecodedMedia,
    MediaSupport,
    Sound,
    Video,
    unusable_media,
)
from endturn.engines.vllm.blanks import blank_frames, blank_video

log = logging.getLogger(__name__)

# These keys of --media-io-kwargs choose and tune one of vLLM's decoders.
_DECODER_KEYS = {
    *("backend", "device", "frame_recovery", "hw_decoders", "keyframe_sampling", "max_height"),
    *("max_width", "num_ffmpeg_threads", "pool_size", "seek_mode", "timeout_sec"),
}
# Some models, such as Kimi K2.5, take their images under this name.
_VISION_CHUNK = "vision_chunk"


def media_support(model: ModelConfig, renderer: BaseRenderer) -> MediaSupport:
    """Ask the model's processor which media it takes, within the operator's flags."""
    if not model.supports_multimodal_inputs:
        return NO_MEDIA
    info = renderer.get_mm_processor().info
    names = {modality: _name(model, modality) for modality in MODALITIES}
    limits = {m: info.allowed_mm_limits[n] for m, n in names.items() if n in info.allowed_mm_limits}
    return MediaSupport(
        {modality: limit for modality, limit in limits.items() if limit},
        {m: f"--limit-mm-per-prompt allows no {m}." for m, limit in limits.items() if not limit},
        partial(_placeholder, model),
        interleaves=model.multimodal_config.interleave_mm_strings,
        reads_python_renderers=True,
        sample_frames=partial(_sample_frames, model, info, _sampling_settings(model)),
        audio_window=_audio_window(info) if limits.get("audio") else None,
    )


def _audio_window(info: Any) -> float | None:
    """Return the feature extractor's window in seconds, or None if it declares none."""
    try:
        if hasattr(info, "get_feature_extractor"):
            extractor = info.get_feature_extractor()
        else:
            extractor = info.get_hf_processor().feature_extractor
        # Some extractors give their window only as the default length to truncate to.
        samples = getattr(extractor, "n_samples", None)
        samples = samples or inspect.signature(extractor).parameters["max_length"].default
        return float(samples / extractor.sampling_rate) or None
    except Exception:  # A model's own code may lack any of these, and it must still be served.
        log.debug("The audio processor declares no window.", exc_info=True)
        return None


def _sampling_settings(model: ModelConfig) -> dict[str, Any]:
    """Return the part of --media-io-kwargs that chooses a video's frames, and warn of the rest."""
    settings = {}
    for modality, given in model.multimodal_config.media_io_kwargs.items():
        for key, value in given.items():
            if modality == "video" and key not in _DECODER_KEYS and value != "pynvvideocodec":
                settings[key] = value
            else:
                flag = f"--media-io-kwargs.{modality}.{key}"
                log.warning("%s has no effect: endturn decodes media itself.", flag)
    return settings


def to_multimodal_data(model: ModelConfig, media: DecodedMedia) -> dict[str, list[Any]]:
    """Return the media as a prompt's `multi_modal_data`."""
    data = {_name(model, kind): list(map(_item, items)) for kind, items in media.items()}
    if images := data.get(_VISION_CHUNK):
        data[_VISION_CHUNK] = [{"type": "image", "image": each, "uuid": None} for each in images]
    return data


def _name(model: ModelConfig, modality: Modality) -> str:
    is_unified = getattr(model.hf_config, "use_unified_vision_chunk", False)
    return _VISION_CHUNK if is_unified and modality == "image" else modality


def _item(item: Decoded) -> Any:
    if isinstance(item, Video):  # A processor may edit the metadata, and ours is cached.
        return item.frames, dict(item.metadata)
    return tuple(item) if isinstance(item, Sound) else item


def _placeholder(model: ModelConfig, modality: Modality, number: int) -> str:
    """Return the model's placeholder, which is empty if its processor inserts media itself."""
    from vllm.model_executor.model_loader import get_model_cls  # This import takes seconds.

    try:
        return get_model_cls(model).get_placeholder_str(modality, number) or ""
    except ValueError as error:
        raise unusable_media(error, modality) from None


def _sample_frames(
    model: ModelConfig, info: Any, given: Mapping[str, Any], count: int, rate: Fraction | None
) -> Mapping[str, Any]:
    """Choose frames as vLLM's server does, by running the model's own loader on a blank video."""
    from vllm.multimodal.media import ImageMediaIO, VideoMediaIO
    from vllm.multimodal.video import get_video_loader_backend_for_processor
    from vllm.transformers_utils.processor import get_video_processor_cls_name

    settings = {
        "video_backend": get_video_loader_backend_for_processor(
            get_video_processor_cls_name(model)
        ),
        # Older releases do not read the processor's own bounds on the number of frames.
        **getattr(info, "get_video_frame_limits", dict)(),
        **given,
    }
    loader = VideoMediaIO(ImageMediaIO(), **settings)
    try:
        if rate is None:
            loaded = loader.load_base64("video/jpeg", blank_frames(count))
        else:
            loaded = loader.load_bytes(blank_video(count, rate))
    except (ValueError, ArithmeticError) as error:  # A video can be too short for a sampler.
        raise unusable_media(error, "video") from None
    _, metadata = loaded.media
    return {key: value for key, value in metadata.items() if not isinstance(value, bytes)}
