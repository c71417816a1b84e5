"""HTTP: each dialect translates to and from one internal request and one stream of chunks."""
