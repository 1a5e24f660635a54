"""Repeat the published circuit of the greater-than task in GPT-2, on all of its 1,000 prompts.

Run it from the project's root as `python -m benchmarks.greater_than FOLDER`. The folder holds
greater_than_data.csv, from github.com/hannamw/EAP-IG. Its authors get 0.8143 for the whole model,
and 0.7449 for the 200 strongest edges.
"""

import sys
from pathlib import Path

import tomlens
from tests.methods.circuits import greater_than

if __name__ == "__main__":
    model = tomlens.load_model("gpt2")
    pairs, metric = greater_than.read(Path(sys.argv[1]), model.tokenizer)
    edges = tomlens.find_circuit(model, pairs, at="all", metric=metric, verify=0).top(200)
    options = {"sizes": [200], "n_random": 1, "area": False, "metric": metric}
    tested = tomlens.evaluate_circuit(model, edges, pairs, **options)
    kept = tested.to_frame()["score"][0]
    print(f"The whole model scores {float(tested.clean.mean()):.4f}, and 200 edges {kept:.4f}.")
