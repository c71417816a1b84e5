"""Send the requests, and time the replies."""
