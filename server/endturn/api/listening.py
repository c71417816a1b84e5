"""The socket and its TLS. Both are set up first, so that a mistake shows before weights load."""

import errno
import socket
import ssl

from uvicorn.config import create_ssl_context

from endturn.api.settings import Settings
from endturn.errors import SetupError


def reserve_port(settings: Settings) -> socket.socket:
    """Bound but not listening, so that a balancer tries elsewhere while the model loads."""
    host, port = settings.host, settings.port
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


def open_port(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.listen(socket.SOMAXCONN)


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.ssl_certfile:
        if settings.ssl_keyfile or settings.ssl_ca_certs or settings.ssl_cert_reqs:
            raise SetupError("The --ssl-* flags need --ssl-certfile.")
        return None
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


def base_url(settings: Settings, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    scheme = "https" if settings.ssl_certfile else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"
