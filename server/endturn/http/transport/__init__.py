"""Sockets: listening, a client's connection, and writes to it."""
