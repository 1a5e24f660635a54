"""What a runner is asked to do, the metrics, and the reference runner."""
