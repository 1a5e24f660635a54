"""Testing chosen heads on held-out stories, against random heads."""
