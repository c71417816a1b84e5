"""`n`, `best_of` and beams, over an engine that runs one sequence at a time."""
