"""Find out what an OpenAI-compatible endpoint does with each parameter, from its replies alone."""
