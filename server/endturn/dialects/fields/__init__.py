"""Fields that endturn does not act on: those that other servers have, and those that nobody has."""
