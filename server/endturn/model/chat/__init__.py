"""A checkpoint's chat template, and the probes that learn about it by rendering samples."""
