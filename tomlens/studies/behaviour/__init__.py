"""Behavioural tests of theory of mind. Users call `tomlens.behaviour`."""
