"""Everything from a model's name to a generator, with the cheap checks first."""

from collections.abc import Sequence

from endturn.errors import RequestError, SetupError, did_you_mean
from endturn.generation.generator import Generator, Policy
from endturn.launch.checkpoint import checkpoint_defaults, open_checkpoint, operator_defaults
from endturn.launch.engines import choose_engine, start_engine
from endturn.launch.options import ModelOptions
from endturn.model.checkpoint import Checkpoint


async def open_generator(options: ModelOptions, known_flags: Sequence[str] = ()) -> Generator:
    wanted = operator_defaults(options)
    engine_name = choose_engine(options)
    checkpoint = open_checkpoint(options)
    _check_template_kwargs(checkpoint, options)
    policy = Policy(
        sampling_defaults=checkpoint_defaults(checkpoint, options) | wanted,
        template_kwargs=options.default_chat_template_kwargs,
        grammar_timeout=options.grammar_timeout,
    )
    engine = await start_engine(engine_name, checkpoint, options, known_flags)
    try:
        generator = Generator(checkpoint, engine, policy)
        for name in wanted.keys() - generator.supported:
            raise RequestError(name, f"the {engine_name} engine cannot apply it.")
    except RequestError as error:
        await engine.aclose()
        raise SetupError(f"--sampling-defaults: {error}") from None
    return generator


def _check_template_kwargs(checkpoint: Checkpoint, options: ModelOptions) -> None:
    known = checkpoint.template.variables if checkpoint.template else set()
    for name in options.default_chat_template_kwargs.keys() - known:
        raise SetupError(
            f"--default-chat-template-kwargs: the chat template does not take '{name}'."
            + did_you_mean(name, known)
        )
