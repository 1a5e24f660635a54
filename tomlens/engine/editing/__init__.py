"""Binds a user's edits to the tokens of prompts, and applies them to the user's own model calls.

An *edit* is a change to activations that a user asks for, such as an ablation. It is plain data
(`tomlens/edits`), and names its tokens only in words, such as `at="last"`. Start with `Binder` in
`binding.py`, which finds those tokens.
"""
