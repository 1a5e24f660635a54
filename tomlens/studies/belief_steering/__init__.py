"""The steering study of Zhu et al. (2024): steer the heads that probes pick."""
