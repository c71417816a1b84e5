"""The streaming parser, which reads every format from its description."""
