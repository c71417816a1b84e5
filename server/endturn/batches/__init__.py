"""Run a file of requests, in OpenAI's batch format, so that a kill loses nothing."""
