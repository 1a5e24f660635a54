"""Published benchmarks, read as their authors wrote them."""
