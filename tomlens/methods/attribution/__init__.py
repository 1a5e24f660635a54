"""Methods that read unpatched runs: the logit lens, direct logit attribution and attention."""
