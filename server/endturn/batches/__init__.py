"""Run a file of requests in OpenAI's batch format, and resume it after a crash."""
