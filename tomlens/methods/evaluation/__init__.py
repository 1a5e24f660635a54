"""Whether a model can do a task: accuracy on pairs and on multiple-choice questions."""
