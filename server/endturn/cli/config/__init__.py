"""The settings of `serve`, from flags, variables and a file, in our spelling or vLLM's."""
