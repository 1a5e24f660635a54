"""What unedited runs show: direct effects on the logits, the logit lens, and attention."""
