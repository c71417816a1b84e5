"""Reshape a conversation so that its chat template neither refuses it nor drops any of it."""
