"""How accuracy and top heads hold up when the stories are varied."""
