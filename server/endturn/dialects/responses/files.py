"""Read the file of an `input_file` part as text."""

import base64
from urllib.parse import unquote_to_bytes

from endturn.core.errors import RequestError, shorten

_NOT_TEXT = ("application/pdf", "audio/", "image/", "video/")


def decode_file(file_data: str, path: str) -> tuple[str, bytes]:
    """Return the media type and content of a `data:` URL, or of bare base64, which has no type."""
    media_type, is_base64 = "", True
    if file_data.startswith("data:"):
        head, _, file_data = file_data.removeprefix("data:").partition(",")
        media_type, is_base64 = head.partition(";")[0].lower(), head.lower().endswith(";base64")
    if not is_base64:
        return media_type, unquote_to_bytes(file_data)
    try:
        return media_type, base64.b64decode("".join(file_data.split()), validate=True)
    except ValueError:
        raise RequestError(path, "must be a data URL, or the file's bytes in base64.") from None


def encode_file(content: bytes) -> str:
    return "data:text/plain;base64," + base64.b64encode(content).decode()


def as_text(content: bytes, media_type: str = "") -> str | None:
    """Return the content if it is UTF-8 text. Clients mislabel source code, so the bytes decide."""
    # A PDF can be all ASCII.
    if media_type.startswith(_NOT_TEXT) or content.startswith(b"%PDF-") or b"\0" in content:
        return None
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None


def not_text(name: str | None) -> str:
    file = f"'{shorten(name)}'" if name else "the file"
    return f"{file} is not UTF-8 text, and only such files can be read. Send its text."


def shown(name: str | None, text: str) -> str:
    """Return a file as the model sees it."""
    opening = f'<file name="{name}">' if name else "<file>"
    return f"{opening}\n{text}\n</file>"
