"""Tracing and tuning mental states in dialogue. Users call `tomlens.costom`."""
