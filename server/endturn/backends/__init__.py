"""One served model: local, remote or for embeddings."""
