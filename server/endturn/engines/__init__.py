"""Engines take one sequence of token ids and stream token ids back."""
