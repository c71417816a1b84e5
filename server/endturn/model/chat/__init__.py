"""A checkpoint's chat template, and what rendering it reveals."""
