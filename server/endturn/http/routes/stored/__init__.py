"""The routes of what outlives a request."""
