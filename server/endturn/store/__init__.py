"""What the server remembers between requests, in one SQLite file that its processes share."""
