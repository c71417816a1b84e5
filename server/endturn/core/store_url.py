"""The URL of a PostgreSQL database, which never shows its password."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

_URL = re.compile(
    r"postgres(?:ql)?(?:\+psycopg)?://(?:(?P<user>[^:/?]*)(?::(?P<password>[^/?]*))?@)?"
    r"(?P<hosts>[^/?@]*)(?:/(?P<dbname>[^/?@&=;:\s]*))?(?:\?(?P<query>.*))?"
)
_HOST = re.compile(r"(?:\[(?P<address>[\w:.%]+)\]|(?P<name>[\w.%-]*))(?::(?P<port>\d{1,5}))?")
_PARAMETER = re.compile(r"(?:user|(?:ssl)?password)=.*|[a-z_]+=(?:(?!password=)[^@])*")
_RESEMBLES = re.compile(r"^\W*(jdbc:)?postgres\w*(\+\w+)?(:|//)|:.*@|password=", re.I | re.S)
_MALFORMED = (
    "it is not a URL like postgresql://USER:PASSWORD@HOST:PORT/DATABASE. "
    "In a password, percent-encode each of / ? & %"
)


@dataclass(frozen=True, slots=True, repr=False)
class StoreUrl:
    """A parsed URL. `str` and `repr` give it without its password or its query."""

    shown: str
    _parameters: tuple[tuple[str, str], ...] = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> "StoreUrl":
        """Read libpq's form of a URL, or raise a `ValueError` that quotes none of it.

        Whatever could be read in two ways is refused, because a part of the password might
        otherwise be taken for the host or the database, which errors name.
        """
        if not (url := _URL.fullmatch(text.strip())):
            raise ValueError(_MALFORMED)
        hosts = [_HOST.fullmatch(each) for each in url["hosts"].split(",")]
        query = url["query"].split("&") if url["query"] else []
        if not (all(hosts) and all(map(_PARAMETER.fullmatch, query))):
            raise ValueError(_MALFORMED)
        found = {name: url[name] for name in ("user", "password", "dbname")}
        found["host"] = ",".join(each["address"] or each["name"] for each in hosts if each)
        found["port"] = ",".join(each["port"] or "" for each in hosts if each)
        found |= dict(each.split("=", 1) for each in query)
        parameters = tuple((name, unquote(value)) for name, value in found.items() if value)
        user = f"{url['user']}@" if url["user"] else ""
        return cls(f"postgresql://{user}{url['hosts']}/{url['dbname'] or ''}", parameters)

    @staticmethod
    def resembles(text: str) -> bool:
        """Return whether the text was probably meant as a URL, and so must not be quoted."""
        return bool(_RESEMBLES.search(text))

    @property
    def parameters(self) -> dict[str, str]:
        """libpq's connection parameters, with the password."""
        return dict(self._parameters)

    def __repr__(self) -> str:
        return self.shown
