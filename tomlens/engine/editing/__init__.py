"""Binds a user's edits to the tokens of prompts, and applies them to the user's own model calls."""
