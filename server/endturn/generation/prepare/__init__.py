"""Turn a request into what an engine takes: parameters, prompt token ids and constraints."""
