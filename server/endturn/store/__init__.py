"""Stored responses, conversations, files and batches, in one file that the processes share."""
