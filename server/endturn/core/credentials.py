"""Expand and check a secret, wherever it was given. No error quotes the secret."""

import ipaddress
import re
from collections.abc import Mapping

from endturn.core.config_file import expanded
from endturn.core.errors import SetupError

# This matches a variable that a shell, Kubernetes, Windows or a template has not filled in.
_UNFILLED = re.compile(
    r"\$\{.*\}|\$\(.*\)|\{\{.*\}\}|^\$[A-Za-z_]\w*$|\$[A-Z_]{3}[A-Z\d_]*$|^%\w+%$|^\$\{"
)
_WRAPPED = re.compile(r"""'.*'|".*"|\[.*\]|\{.*\}|<.*>""")
# YAML and templates write these for a missing value or a switch, and anyone could guess them.
_NOT_KEYS = {"~", "null", "none", "nil", "undefined", "true", "false", "yes", "no", "on", "off"}


def read_secret(text: str, environ: Mapping[str, str], where: str) -> str:
    """Return the secret that the text stands for. `where` names the setting in an error."""
    secret: str = expanded(text.strip(), environ, where).strip()
    if not secret:  # An unset variable in a start script must not leave the server open.
        problem = "is empty. Give one, or remove the setting."
    elif not all(expanded(part, environ).strip() for part in re.findall(r"\$\{[^}]*\}", text)):
        problem = "has a variable in it that is empty. Set the variable."
    elif _UNFILLED.search(secret):
        problem = "holds the name of a variable that nothing filled in. Write it as ${NAME}."
    elif not re.fullmatch(r"[!-~]+", secret):
        problem = (
            "has characters that cannot go in a header. "
            "Remove any space, line break or character outside ASCII."
        )
    elif _WRAPPED.fullmatch(secret):
        problem = "is wrapped in quotes or brackets, which would become part of it. Remove them."
    else:
        return secret
    raise SetupError(f"{where}: the key {problem}")


def read_access_key(text: str, environ: Mapping[str, str], where: str) -> str:
    """Return a secret that admits callers to this server, and so must not be a placeholder."""
    key = read_secret(text, environ, where)
    if key.lower() in _NOT_KEYS:
        raise SetupError(
            f"{where}: the key is a word such as null or true, which anyone could guess. "
            "Give a secret, or remove the setting."
        )
    return key


def is_loopback(host: str) -> bool:
    """Whether a host is this machine, where a key is not exposed and may not be needed."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
