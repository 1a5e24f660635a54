"""The steering study of Zhu et al. (2024), which users run as `tomlens.evaluate_steering`.

Linear probes find the attention heads from which a character's belief can be read. The study adds
the probes' directions to those heads, and tests whether the model's answers on beliefs improve.
"""
