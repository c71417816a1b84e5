"""The ways to run a model's `forward`, and the choice between them."""
