"""Results, their intervals and tests, and their files. Nothing here needs torch."""
