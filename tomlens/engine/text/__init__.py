"""Turns text into tokens: chat templates, spans, and the alignment of a pair's two prompts."""
