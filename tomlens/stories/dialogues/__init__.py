"""Conversations that are labelled with their speakers' desires, beliefs and intentions."""
