"""The models that do something other than generate text."""
