"""How a checkpoint writes its tool calls and its reasoning."""
