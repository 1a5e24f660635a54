"""Linear probes on every head or layer."""
