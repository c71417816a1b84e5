"""Hide the secrets in a setting's text: by the name that they go under, or their place in a URL."""

import re

HIDDEN = "<hidden>"

_NAME = (
    r"(?:(?:secret|passw|credential)[\w-]*|key|key[_-]id|token|auth|authorization|sig|signature)"
)
_SECRET_FLAG = re.compile(rf"{_NAME}\+?$", re.IGNORECASE)
_IN_JSON = re.compile(rf'({_NAME}"\s*:\s*)(?:"(?:\\.|[^"\\])*"|\[[^\]]*\]|[\w.+-]+)', re.IGNORECASE)
_IN_QUERY = re.compile(rf'({_NAME}=)[^&"\s]+', re.IGNORECASE)
_USER_AND_PASSWORD = re.compile(r'(?<=://)[^"]*@')


def redact(flag: str, text: str) -> str:
    if "." in flag and _SECRET_FLAG.search(flag):
        return HIDDEN
    text = _USER_AND_PASSWORD.sub(f"{HIDDEN}@", text)
    return _IN_QUERY.sub(rf"\1{HIDDEN}", _IN_JSON.sub(rf'\1"{HIDDEN}"', text))
