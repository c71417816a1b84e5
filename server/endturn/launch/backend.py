"""Everything from a model's name to a backend, with the cheap checks first."""

from dataclasses import replace

from endturn.backends.base import Backend
from endturn.backends.local import LocalBackend, Policy, supported_over
from endturn.cache import Cache
from endturn.errors import RequestError, SetupError, did_you_mean
from endturn.generation.prepare.images import ImagePolicy
from endturn.launch.checkpoint import checkpoint_defaults, open_checkpoint, operator_defaults
from endturn.launch.engines import (
    choose_engine,
    refuse_vllm_options,
    start_engine,
)
from endturn.launch.options import ModelOptions
from endturn.launch.tasks import open_task, refuse_options_of_other_tasks
from endturn.launch.upstreams import REMOTE_ENGINES, open_remote, refuse_upstream_options
from endturn.model.checkpoint import Checkpoint


async def open_backend(options: ModelOptions) -> Backend:
    wanted = operator_defaults(options)
    if options.engine in REMOTE_ENGINES:
        return await open_remote(options, wanted, _image_policy(options))
    refuse_upstream_options(options)
    engine_name = choose_engine(options)
    if engine_name == "transformers":
        refuse_vllm_options(engine_name, options)
    checkpoint = open_checkpoint(replace(options, engine=engine_name))
    refuse_options_of_other_tasks(checkpoint.task, options)
    if checkpoint.head:
        return await open_task(engine_name, checkpoint, options)
    _check_template_kwargs(checkpoint, options)
    inherited = checkpoint_defaults(checkpoint, options)
    owner = "checkpoint" if options.generation_config == "auto" else "operator"
    policy = Policy(
        sampling_defaults=inherited | wanted,
        default_sources=dict.fromkeys(inherited, owner) | dict.fromkeys(wanted, "operator"),
        template_kwargs=options.default_chat_template_kwargs,
        grammar_timeout=options.grammar_timeout,
        grammar_ms_per_token=options.max_grammar_ms_per_token,
        max_tool_grammar_bytes=options.max_tool_grammar_bytes,
        token_cache_bytes=options.token_cache_bytes,
        images=_image_policy(options),
        max_logprobs=options.max_logprobs_per_request,
        trusts_processor_kwargs=options.trust_request_mm_kwargs,
    )
    engine = await start_engine(engine_name, checkpoint, options)
    try:
        backend = LocalBackend(checkpoint, engine, policy)
        for name in wanted.keys() - supported_over(engine.capabilities.params):
            raise RequestError(name, f"the {engine_name} engine cannot apply it.")
    except RequestError as error:
        await engine.aclose()
        raise SetupError(f"--sampling-defaults: {error}") from None
    return backend


def _image_policy(options: ModelOptions) -> ImagePolicy:
    return ImagePolicy(
        [host.lower() for host in options.allowed_media_domains],
        options.max_images,
        options.max_image_bytes,
        options.max_image_pixels,
        Cache("images", options.image_cache_bytes),
    )


def _check_template_kwargs(checkpoint: Checkpoint, options: ModelOptions) -> None:
    known = checkpoint.template.variables if checkpoint.template else set()
    for name in options.default_chat_template_kwargs.keys() - known:
        raise SetupError(
            f"--default-chat-template-kwargs: the chat template does not take '{name}'."
            + did_you_mean(name, known)
        )
