"""Other servers as engines. They take whole requests."""
