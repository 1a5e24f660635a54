"""One call of a method: its arguments, and the scoring loop that every method uses."""
