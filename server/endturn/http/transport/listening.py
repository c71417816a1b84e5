"""The socket and its TLS. Both are set up first, so that a mistake shows before weights load."""

import errno
import logging
import socket
import ssl
from pathlib import Path

from uvicorn.config import create_ssl_context

from endturn.core.errors import SetupError
from endturn.http.settings import ServerSettings

log = logging.getLogger(__name__)


def reserve_address(settings: ServerSettings) -> socket.socket:
    """Bind the socket without listening, so that a balancer tries elsewhere while models load."""
    return _bind_path(settings.uds) if settings.uds else _bind_port(settings.host, settings.port)


def release_address(settings: ServerSettings) -> None:
    if settings.uds:
        Path(settings.uds).unlink(missing_ok=True)


def open_port(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.listen(socket.SOMAXCONN)


def check_tls_flags(settings: ServerSettings) -> None:
    others = settings.ssl_keyfile or settings.ssl_ca_certs or settings.ssl_cert_reqs
    if others and not settings.ssl_certfile:
        raise SetupError("The --ssl-* flags need --ssl-certfile.")


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    check_tls_flags(settings)
    if not settings.ssl_certfile:
        return None
    context = _load_tls(settings)
    if settings.enable_ssl_refresh:
        _follow_files(context, settings)
    return context


def base_url(settings: ServerSettings, listener: socket.socket) -> str:
    scheme = "https" if settings.ssl_certfile else "http"
    if settings.uds:
        return f"{scheme}://localhost"
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def _bind_path(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(path)
    except OSError as error:
        listener.close()
        hint = " Remove it if no server is running." if error.errno == errno.EADDRINUSE else ""
        raise SetupError(f"--uds: cannot listen on {path}: {error}.{hint}") from None
    return listener


def _bind_port(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(
                f"Port {port} on {host} is in use. Pick another with --port."
            ) from None
        raise SetupError(f"Cannot listen on {host} port {port}: {error}") from None
    # Left on, the option would let a second server bind the port until this one listens.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return listener


def _follow_files(context: ssl.SSLContext, settings: ServerSettings) -> None:
    """Reload the certificate files at a handshake if they have changed and can be used."""
    paths = [settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs]

    def versions() -> list[tuple[int, int]]:
        stats = [Path(path).stat() for path in paths if path]
        return [(stat.st_ino, stat.st_ctime_ns) for stat in stats]

    current, loaded = context, versions()

    def on_handshake(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        nonlocal current, loaded
        try:
            if (latest := versions()) != loaded:
                loaded = latest
                current = _load_tls(settings)
        except (OSError, SetupError) as error:
            log.warning("The last certificate stays in use. %s", error)
        connection.context = current

    context.sni_callback = on_handshake


def _load_tls(settings: ServerSettings) -> ssl.SSLContext:
    assert settings.ssl_certfile
    try:
        return create_ssl_context(
            certfile=settings.ssl_certfile,
            keyfile=settings.ssl_keyfile,
            password=None,
            ssl_version=ssl.PROTOCOL_TLS_SERVER,
            cert_reqs=settings.ssl_cert_reqs,
            ca_certs=settings.ssl_ca_certs,
            ciphers=settings.ssl_ciphers,
        )
    except (OSError, ValueError) as error:
        raise SetupError(f"The --ssl-* files or settings cannot be used: {error}") from None
