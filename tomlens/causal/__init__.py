"""Interchange interventions: does a network compute the variables of a causal model?"""
