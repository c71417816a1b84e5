"""The served models: local or remote generation, embeddings, scores and speech."""
