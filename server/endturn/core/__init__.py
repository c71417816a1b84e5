"""The types that pass between the layers, and the helpers that all of them use."""
