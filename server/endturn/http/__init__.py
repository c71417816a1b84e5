"""The HTTP server: sockets, keys, limits, metrics and routes."""
