"""The model: loading it, one view of both TransformerLens classes, and its fingerprints."""
