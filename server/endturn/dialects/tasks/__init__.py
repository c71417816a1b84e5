"""The requests that ask for something other than generated text."""
