"""Refuse options that cannot apply, as their declarations say. `--dry-run` checks the same."""

from endturn.backends.models import TASKS
from endturn.core.errors import SetupError, UnknownFlagError
from endturn.core.options import REMOTE_ENGINES, TORCH_ENGINES, flag_of
from endturn.engines.llamacpp.command import checked_flags
from endturn.launch.checkpoint import operator_defaults
from endturn.launch.engines import engine_without_probing
from endturn.launch.options import MODEL_OPTIONS, ModelOptions
from endturn.launch.upstreams import check_remote_options
from endturn.model.files import refuse_url


def check_options(options: ModelOptions) -> str:
    """Make the checks that need no checkpoint, network or GPU, and return the engine's name.

    The name is "auto" if the engine depends on whether there is a GPU.
    """
    operator_defaults(options)
    engine = engine_without_probing(options)
    check_against_engine(engine, options)
    refuse_url(options.tokenizer or "")
    if engine in REMOTE_ENGINES:
        check_remote_options(options)
    else:
        for name in (options.model, *(location for _, location in options.lora_modules)):
            refuse_url(name)
    return engine


def check_against_engine(engine: str, options: ModelOptions) -> None:
    """Refuse the options and engine flags that this engine cannot apply."""
    possible = TORCH_ENGINES if engine == "auto" else (engine,)
    for name in options.given():
        option, flag = MODEL_OPTIONS[name], flag_of(name)
        if not any(each in option.engines for each in possible):
            raise SetupError(
                f"{flag} does not apply to the {' or '.join(possible)} engine. {flag} needs "
                f"--engine {' or '.join(option.engines)}. {option.hints.get(engine, '')}".rstrip()
            )
    if "vllm" in possible:
        return
    if len(options.devices) > 1:
        raise SetupError(f"--devices: several GPUs need --engine vllm, not {engine}.")
    if engine == "llamacpp":
        checked_flags(options.engine_flags)
    elif options.engine_flags:
        flag = options.engine_flags[0].partition("=")[0]
        advice = " vLLM's own flags need --engine vllm."
        raise UnknownFlagError(flag, f" or of the {engine} engine", advice=advice)


def check_against_task(task: str, options: ModelOptions) -> None:
    """Refuse the options of other tasks. A shared option may be meant for another model."""
    for name in options.given():
        option = MODEL_OPTIONS[name]
        if option.scope == "one model" and option.tasks and task not in option.tasks:
            verbs = " or ".join(info.verb for each, info in TASKS.items() if each in option.tasks)
            raise SetupError(f"{flag_of(name)} applies to models that {verbs}.")
