"""Turn the options of all of a server's models into its table, at the start and at each reload."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from endturn.backends.models import Models, ServedModel, served_names
from endturn.backends.unloaded import UnloadedBackend
from endturn.core.errors import SetupError
from endturn.engines.lifetime import blocking_starts, start_step
from endturn.launch.backend import open_model
from endturn.launch.checks import check_options
from endturn.launch.gpu_memory import Placement, share_memory
from endturn.launch.options import ModelOptions, about_model
from endturn.launch.unloaded import describe_model

if TYPE_CHECKING:
    from endturn.engines.vllm.startup.group import Member


async def open_models(
    wanted: Sequence[ModelOptions], member: "Member | None" = None, most_loaded: int | None = None
) -> Models:
    """Start the models that have no idle timeout, and check the others.

    They start one after another, since vLLM sizes its cache by watching free memory.
    """
    is_one = len(wanted) == 1
    placed = [Placement(wanted[0], {})] if is_one else share_memory(wanted, (), (), most_loaded)
    models = [_unloaded(*each, is_named=not is_one) for each in zip(wanted, placed, strict=True)]
    try:
        for model in models:
            if model.idle_timeout is None:
                with about_model(None if is_one else model.given.model), blocking_starts():
                    await model.take_over(await open_model(model.placed, member))
    except SetupError:
        await Models(*models).aclose()
        raise
    return Models(*models)


async def prepare_models(
    wanted: Sequence[ModelOptions],
    table: Models,
    held: Sequence[ServedModel],
    most_loaded: int | None,
) -> list[ServedModel]:
    """Return the model for each of the options: the table's, if it works and has just those."""
    working = [model for model in table if not model.failure]
    found = [next((m for m in working if m.given == each), None) for each in wanted]
    new = [options for options, model in zip(wanted, found, strict=True) if not model]
    kept = [model for model in found if model]
    leaving = [model for model in held if model not in kept and not model.failure]

    def place() -> list[ServedModel]:
        staying, going = [m.placed for m in kept], [m.placed for m in leaving]
        placed = share_memory(new, staying, going, most_loaded)
        made = [_unloaded(*each, is_named=True) for each in zip(new, placed, strict=False)]
        for model, placement in zip((*kept, *leaving), placed[len(new) :], strict=True):
            model.room = placement.room
        return made

    made = iter(await start_step(place) if new else ())
    return [model or next(made) for model in found]


def _unloaded(options: ModelOptions, placement: Placement, *, is_named: bool) -> ServedModel:
    with about_model(options.model if is_named else None):
        if options.idle_timeout is None:  # It loads before any request can find it.
            names = served_names(options.served_model_name, options.model)
            model = ServedModel(UnloadedBackend(check_options(options)), names)
            model.backend.adapters = tuple(name for name, _ in options.lora_modules)
        else:
            model = describe_model(placement.options)
    model.given, model.idle_timeout = options, options.idle_timeout
    model.placed, model.room = placement
    model.open = partial(open_model, placement.options)
    return model
