"""Whether a model does a task, and for the right reason."""
