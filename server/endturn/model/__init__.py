"""Reads a checkpoint's configs, tokenizer and chat template. Nothing here loads weights."""
