"""Each API's JSON to one `Request`, and `Chunk`s back to its bytes. Nothing here does I/O."""
