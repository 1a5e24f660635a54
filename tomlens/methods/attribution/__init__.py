"""What unedited runs hold: the logit lens, direct logit attribution and attention."""
