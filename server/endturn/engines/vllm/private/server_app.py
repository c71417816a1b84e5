"""Build the app of `vllm serve` around an engine client, without its server or its middleware."""

import asyncio
import importlib
import threading
import typing
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any
from unittest.mock import patch

from pydantic import BaseModel
from vllm.entrypoints.launchers.api_server import app_state, routers
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve import create_error_response
from vllm.entrypoints.serve.sagemaker import api_router as sagemaker
from vllm.renderers import BaseRenderer
from vllm.v1.engine.async_llm import AsyncLLM

from endturn.engines.vllm.private import expect_attributes, expect_parameters

_ARGUMENT_MODULES = ("vllm.entrypoints.common.cli_args", "vllm.entrypoints.launchers.cli_args")
_PROCESSORS = ("process_for_engine", "process_for_engine_async")
# Each model builds its app in a thread of its own, and a patch must outlast one whole use.
_PATCHING = threading.Lock()


def check() -> None:
    expect_parameters(routers.register_api_routers, "args", "app", "supported_tasks", None)
    expect_parameters(app_state.init_app_state, "engine_client", "state", "args", "supported_tasks")
    expect_parameters(OpenAIServingModels.model_name, "self", "lora_request")
    for name in _PROCESSORS:
        expect_parameters(
            getattr(BaseRenderer, name),
            *("self", "prompt", "arrival_time"),
            skip_mm_cache=None,
            also=("tok_params",),
        )
    expect_attributes(AsyncLLM, "encode", "generate", "is_sleeping")
    expect_attributes(_front_end_arguments(), "chat_template", "trust_request_chat_template")
    expect_attributes(routers.FastAPI, "user_middleware", "exception_handlers")
    if not callable(sagemaker.attach_router):
        raise TypeError("SageMaker's routes are attached in another way")


def arguments(settings: Mapping[str, Any]) -> Namespace:
    """Return the arguments of `vllm serve`: its front end's defaults under these settings."""
    return Namespace(**vars(_front_end_arguments()()) | dict(settings))


def build(llm: AsyncLLM, client: Any, args: Namespace, name: Callable[[], str]) -> Any:
    """Return an ASGI app whose handlers run their sequences on `client`. This takes seconds.

    An exception leaves the app as it was raised. `name` gives the model's name for a reply.
    """
    tasks = asyncio.run(llm.get_supported_tasks())  # vLLM has cached these since the start.
    app = routers.FastAPI(openapi_url=None)
    app.state.args = args
    # SageMaker's library would reconfigure logging, and run any script in its model folder.
    with _PATCHING, patch.object(sagemaker, "attach_router"):
        routers.register_api_routers(args, app, tasks, llm.model_config)
    app.user_middleware.clear()  # It would count each request in the metrics a second time.
    app.exception_handlers.clear()
    asyncio.run(app_state.init_app_state(client, app.state, args, tasks))
    app.state.engine_client = llm  # The control routes insist on the real class.
    app.state.openai_serving_models.model_name = lambda *_, **__: name()
    # vLLM's media cache would mark an image as sent, though the request may still be abandoned.
    for method in _PROCESSORS:
        setattr(llm.renderer, method, _without_media_cache(getattr(llm.renderer, method)))
    return app


def find_route(app: Any, method: str, path: str) -> Any:
    matches = (r for r in app.routes if r.path == path and method in getattr(r, "methods", ()))
    return next(matches, None)


def body_fields(route: Any, given: Collection[str]) -> frozenset[str] | None:
    """Return the fields of the route's schemas that fit the `given` ones, if it declares any."""
    if not route.body_field:
        return None
    schemas = [
        {field.alias or name: field.is_required() for name, field in schema.model_fields.items()}
        for schema in _schemas(route.body_field.field_info.annotation)
    ]
    # The caller may leave `model` out, since endturn fills it in.
    present = {*given, "model", "file"}
    fitting = [each for each in schemas if present.issuperset(n for n in each if each[n])]
    return frozenset().union(*fitting or schemas) or None


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return the status and the body with which `vllm serve` reports an exception."""
    reply = create_error_response(error)
    return reply.error.code, reply.model_dump()


def _schemas(annotation: Any) -> Iterator[type[BaseModel]]:
    if members := typing.get_args(annotation):
        for member in members:
            yield from _schemas(member)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation


def _without_media_cache(process: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **named: process(*args, **named | {"skip_mm_cache": True})


def _front_end_arguments() -> Any:
    for name in _ARGUMENT_MODULES:
        with suppress(ModuleNotFoundError):
            return importlib.import_module(name).FrontendArgs
    raise ImportError("the front end's arguments have moved")
