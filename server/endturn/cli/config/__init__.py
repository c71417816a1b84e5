"""Read the settings of `serve` and `batch` from flags, variables and a config file."""
