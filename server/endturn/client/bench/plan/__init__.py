"""From a config and its data sets to the requests that a run sends."""
