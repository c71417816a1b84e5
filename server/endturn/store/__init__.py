"""Stored responses, files and batches, in one SQLite file that the server's processes share."""
