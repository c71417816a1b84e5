"""Turn generated tokens into text, reasoning and tool calls, and apply stop strings."""
