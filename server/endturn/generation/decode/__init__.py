"""From tokens to text, stop strings, reasoning and tool calls."""
