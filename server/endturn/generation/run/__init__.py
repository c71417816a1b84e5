"""Run a request's sequences on an engine: `n`, `best_of`, beams and reasoning budgets."""
