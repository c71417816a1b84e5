"""The generation parameters, and the types from which request schemas are built."""

from endturn.core.params.declarations import ALIASES as ALIASES
from endturn.core.params.declarations import NEUTRAL as NEUTRAL
from endturn.core.params.declarations import NOT_WITH as NOT_WITH
from endturn.core.params.declarations import PARAM_INFO as PARAM_INFO
from endturn.core.params.declarations import GenerationParams as GenerationParams
from endturn.core.params.declarations import StructuredOutputs as StructuredOutputs
from endturn.core.params.types import MAX_BIASES as MAX_BIASES
from endturn.core.params.types import MAX_LOGPROBS as MAX_LOGPROBS
from endturn.core.params.types import MAX_STOP_IDS as MAX_STOP_IDS
from endturn.core.params.types import Items as Items
from endturn.core.params.types import Listed as Listed
from endturn.core.params.types import Number as Number
from endturn.core.params.types import RepetitionDetection as RepetitionDetection
from endturn.core.params.types import RequestModel as RequestModel
from endturn.core.params.types import Text as Text
from endturn.core.params.types import is_empty as is_empty
from endturn.core.params.types import refusal_at as refusal_at
