"""Conversations with known desires, beliefs and intentions."""
