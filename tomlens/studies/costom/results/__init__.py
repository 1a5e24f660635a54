"""The results of `costom.trace`, `costom.respond` and `costom.controls`."""
