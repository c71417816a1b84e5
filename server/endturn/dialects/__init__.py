"""Translates each API's JSON into a `Request`, and `Chunk`s into its reply. It does no I/O."""
