"""Tiny checkpoints of real architectures that take images, audio and video."""

import json
import re

from tests.support import unusual
from tests.support.models import edit_json

_OMNI_TOKENS = {
    "image_token": "<|IMAGE|>",
    "audio_token": "<|AUDIO|>",
    "video_token": "<|VIDEO|>",
    "vision_bos_token": "<|vision_bos|>",
    "vision_eos_token": "<|vision_eos|>",
    "audio_bos_token": "<|audio_bos|>",
    "audio_eos_token": "<|audio_eos|>",
}
_OMNI_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{% if p.type == 'image' %}<|vision_bos|><|IMAGE|><|vision_eos|>"
    "{% elif p.type == 'video' %}<|vision_bos|><|VIDEO|><|vision_eos|>"
    "{% elif p.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>"
    "{% else %}{{ p.text }}{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def write_omni(out):
    """Qwen2.5-Omni's thinker, with random weights. It takes all three modalities."""
    import torch
    import transformers as hf
    from safetensors.torch import save_file

    unusual.write_without_template(out, ())
    tokenizer = hf.Qwen2Tokenizer.from_pretrained(out, extra_special_tokens=_OMNI_TOKENS)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    pixels = {"size": {"shortest_edge": 28 * 28, "longest_edge": 112 * 112}}
    hf.Qwen2_5OmniProcessor(
        hf.Qwen2VLImageProcessor(**pixels),
        hf.Qwen2VLVideoProcessor(**pixels),
        hf.WhisperFeatureExtractor(feature_size=128),
        tokenizer,
        _OMNI_TEMPLATE,
    ).save_pretrained(out)
    ids = {name: tokenizer.convert_tokens_to_ids(text) for name, text in _OMNI_TOKENS.items()}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    thinker = {
        "text_config": unusual.SHAPE | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        "audio_config": {"d_model": 64, "encoder_ffn_dim": 64, "output_dim": 64}
        | {"encoder_layers": 1, "encoder_attention_heads": 1},
        "vision_config": {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": 64}
        | {"depth": 1, "num_heads": 1, "fullatt_block_indexes": [0]},
        **{f"{kind}_token_index": ids[f"{kind}_token"] for kind in ("image", "audio", "video")},
        **{f"{kind}_start_token_id": ids[f"{kind}_bos_token"] for kind in ("audio", "vision")},
        **{f"{kind}_end_token_id": ids[f"{kind}_eos_token"] for kind in ("audio", "vision")},
    }
    config = hf.Qwen2_5OmniConfig(thinker_config=thinker, architectures=["Qwen2_5OmniModel"])
    config.save_pretrained(out)
    torch.manual_seed(0)
    model = hf.Qwen2_5OmniThinkerForConditionalGeneration(config.thinker_config)
    # The published checkpoints, which vLLM reads, have older names than transformers' classes.
    newer = r"^model\.(?=audio_tower|visual)|language_model\."
    weights = {f"thinker.{re.sub(newer, '', k)}": v.clone() for k, v in model.state_dict().items()}
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    return out


def write_qwen2_audio(out):
    """Qwen2-Audio without weights. Its processor cuts a clip at 30 s."""
    marks = ["<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"]
    return _write_listener(out, "Qwen2Audio", _OMNI_TEMPLATE, marks)


def write_audio_flamingo(out):
    """Audio Flamingo 3 without weights. Its processor takes three windows of 30 s."""
    template = _OMNI_TEMPLATE.replace("<|audio_bos|><|AUDIO|><|audio_eos|>", "<sound>")
    return _write_listener(out, "AudioFlamingo3", template, ["<sound>"], max_audio_len=90)


def _write_listener(out, family, template, marks, **settings):
    """The first of `marks` is a clip's placeholder."""
    import transformers as hf

    unusual.write_without_template(out, ())
    tokenizer = hf.Qwen2Tokenizer.from_pretrained(out)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *marks], special_tokens=True)
    extractor = hf.WhisperFeatureExtractor(feature_size=128)
    processor = getattr(hf, f"{family}Processor")
    processor(extractor, tokenizer, chat_template=template, **settings).save_pretrained(out)
    getattr(hf, f"{family}Config")(
        text_config=unusual.SHAPE | {"model_type": "qwen2", "vocab_size": len(tokenizer)},
        audio_token_id=tokenizer.convert_tokens_to_ids(marks[0]),
        architectures=[f"{family}ForConditionalGeneration"],
    ).save_pretrained(out)
    return out


def write_pixtral(out):
    """Pixtral in Mistral's own layout. Its vision encoder needs `--load-format dummy`."""
    unusual.make_native(unusual.write_tekken(out, "v13"))
    edit_json(out / "tekken.json", image={"image_patch_size": 16, "max_image_size": 128})
    encoder = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    encoder |= {"num_attention_heads": 1, "num_channels": 3, "rope_theta": 1e4}
    encoder |= {"image_size": 128, "patch_size": 16, "image_token_id": 10}
    edit_json(out / "params.json", vision_encoder=encoder)
    return out


def write_voxtral(out):
    """Voxtral in Mistral's own layout, without the weights of its audio encoder."""
    unusual.make_native(unusual.write_tekken(out, "v13"))
    marks = json.loads((out / "tekken.json").read_bytes())["special_tokens"]
    for text in "[AUDIO]", "[BEGIN_AUDIO]", "[TRANSCRIBE]":
        marks.append({"rank": len(marks), "token_str": text, "is_control": True})
    spectrum = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    audio = {"sampling_rate": 16_000, "frame_rate": 12.5, "chunk_length_s": 2.0}
    audio["audio_encoding_config"] = spectrum
    edit_json(out / "tekken.json", special_tokens=marks, audio=audio)
    encoder = {"dim": 64, "hidden_dim": 64, "head_dim": 64, "n_layers": 1, "n_heads": 1}
    encoder |= {"vocab_size": 64, "max_source_positions": 100}
    encoder["audio_encoding_args"] = spectrum | {"sampling_rate": 16_000}
    whisper = {"encoder_args": encoder, "downsample_args": {"downsample_factor": 4}}
    edit_json(out / "params.json", multimodal={"whisper_model_args": whisper})
    return out
