"""Make vLLM pool an embedder's tokens as its checkpoint says, or stop the start."""

from vllm.config import PoolerConfig
from vllm.config.pooler import SequencePoolingType
from vllm.engine.arg_utils import AsyncEngineArgs

from endturn.errors import SetupError
from endturn.model.tasks.embedding import Embedder

_TYPES: dict[tuple[str, ...], SequencePoolingType] = {
    ("mean",): "MEAN",
    ("cls",): "CLS",
    ("lasttoken",): "LAST",
}


def set_pooling(args: AsyncEngineArgs, embedder: Embedder) -> None:
    """Name the mode, since vLLM takes the architecture's default for one that it cannot read.

    What the operator set in --pooler-config stays.
    """
    if embedder.text.default_prompt and not embedder.include_prompt:
        raise SetupError(
            "This checkpoint leaves its default prompt out of the pooling (include_prompt), which "
            "vLLM cannot do. Use --engine transformers."
        )
    config = args.pooler_config = args.pooler_config or PoolerConfig()
    config.seq_pooling_type = config.seq_pooling_type or _TYPES.get(embedder.modes)
    if not config.seq_pooling_type:
        raise SetupError(
            f"This checkpoint's pooling is {' and '.join(embedder.modes)}, and vLLM runs only one "
            "of mean, cls and lasttoken. Use --engine transformers."
        )
