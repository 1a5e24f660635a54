"""Whether results hold when stories change in ways that should not matter."""
