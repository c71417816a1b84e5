"""From a request to engine sequences, and from their tokens back to text."""
