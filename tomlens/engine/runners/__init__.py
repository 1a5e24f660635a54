"""What a runner is and what it is asked to do, the metrics, and the reference runner."""
