"""What vLLM's flags and a checkpoint's config make of the engine, short of starting one."""

from types import SimpleNamespace

import pytest

pytest.importorskip("vllm")

from endturn.core.errors import SetupError
from endturn.engines.vllm.capabilities import capabilities_of
from endturn.engines.vllm.startup.config import create_config
from endturn.launch.checkpoint import open_checkpoint
from endturn.launch.options import ModelOptions
from endturn.launch.vllm import vllm_arguments
from tests.support import models


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return models.write_tiny(tmp_path_factory.mktemp("configured"))


def configure(folder, *flags):
    flags = ("--enforce-eager", *map(str, flags))
    options = ModelOptions(str(folder), "vllm", dtype="float32", max_num_seqs=4, engine_flags=flags)
    return create_config(vllm_arguments(open_checkpoint(options), options))


def capabilities(config):
    llm = SimpleNamespace(
        vllm_config=config, model_config=config.model_config, tokenizer=None, renderer=None
    )
    return capabilities_of(llm, ())


def test_reasoning_parser_in_the_core_does_not_hold_a_grammar_back(tiny):
    config = configure(tiny, "--structured-outputs-config", '{"reasoning_parser": "deepseek_r1"}')
    assert config.structured_outputs_config.enable_in_reasoning


def test_sampling_mask_stops_the_start_by_name(tiny):
    with pytest.raises(SetupError, match="--return-sampling-mask"):
        configure(tiny, "--return-sampling-mask", "--logprobs-mode", "processed_logprobs")


@pytest.mark.parametrize(
    "flags",
    [
        ["--runner", "pooling"],
        ["--convert", "embed"],
        ["--hf-overrides", '{"architectures": ["LlamaForSequenceClassification"]}'],
    ],
    ids=lambda flags: flags[0],
)
def test_flag_can_make_a_chat_checkpoint_a_pooling_model(tiny, flags):
    assert configure(tiny, *flags).model_config.runner_type == "pooling"


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        ([], 1),
        (["--data-parallel-size", 8], 8),
        (["--data-parallel-size", 8, "--data-parallel-size-local", 2], 8),
        (["-dp", 8, "--data-parallel-size-local", 2, "--data-parallel-hybrid-lb"], 2),
    ],
)
def test_places_count_every_rank_that_the_server_feeds(tiny, flags, ranks):
    assert capabilities(configure(tiny, *flags)).max_sequences == 4 * ranks


@pytest.mark.parametrize("schedule", [{}, {"t_min": 0.4, "t_max": 0.8}])
def test_diffusion_model_reports_only_what_its_sampler_applies(tmp_path, schedule):
    folder = models.write_tiny(tmp_path)
    # transformers drops unknown keys from a file that says it came from the model's config.
    models.edit_json(folder / "generation_config.json", _from_model_config=False, **schedule)
    config = configure(folder)
    usual = capabilities(config).params
    config.model_config.hf_config.canvas_length = 8  # vLLM knows a diffusion model by this.
    del config.model_config.is_diffusion  # It had cached the earlier answer.
    lost = usual - capabilities(config).params
    assert lost >= {"presence_penalty", "no_repeat_ngram_size", "top_p_decay", "bad", "seed"}
    assert ("temperature" in lost, "top_p" in lost) == (bool(schedule), False)
