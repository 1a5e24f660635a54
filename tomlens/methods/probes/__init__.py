"""Linear probes on attention heads and on the residual stream."""
