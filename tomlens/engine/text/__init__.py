"""Turns text into tokens: chat templates, spans, and the alignment of a pair's two prompts.

A pair is a clean and a corrupt prompt that differ in one respect, and a span is a named stretch of
a prompt. Start with `Encoder` in `tokens.py`.
"""
