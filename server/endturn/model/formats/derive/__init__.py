"""Find a checkpoint's formats by rendering samples and comparing the results."""
