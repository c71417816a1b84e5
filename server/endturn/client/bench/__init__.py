"""Put an OpenAI-compatible endpoint under load, and report how fast it answers."""
