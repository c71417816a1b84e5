"""From a request to what an engine takes: defaults, support, template, ids, constraints."""
