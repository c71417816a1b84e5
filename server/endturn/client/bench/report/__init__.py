"""A run's figures, as JSON, a table and a page."""
