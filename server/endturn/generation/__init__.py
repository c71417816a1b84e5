"""Turn a request into engine sequences, and turn their tokens back into text."""
