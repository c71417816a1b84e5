"""Reshape a conversation into one that its template renders whole."""
