"""Edits that users apply to a model: ablations, vectors, masks and LoRA, as plain data."""
