"""The requests that upload a file and create a batch from it."""

from typing import Annotated, Literal

from pydantic import Field

from endturn.dialects.base import Body
from endturn.dialects.unknown_fields import DialectModel


class Lifetime(DialectModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, le=2**31)


class FileBody(DialectModel):
    """A file upload, which is sent as a form."""

    file: bytes
    purpose: Literal["batch", "user_data", "assistants"] = "batch"
    expires_after: Lifetime | None = None


class BatchBody(Body):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = "24h"
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = (
        Field(default_factory=dict, max_length=16)
    )
    output_expires_after: Lifetime | None = None
