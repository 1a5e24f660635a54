"""Interchange interventions, attention knockout and the search for subspaces."""
