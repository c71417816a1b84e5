"""Turn options into running models. The command and the Python interface both use this."""
