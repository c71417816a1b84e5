"""The backends that do something other than generate text."""
