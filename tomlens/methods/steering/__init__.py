"""Steering vectors from pairs of prompts, and generating text under edits."""
