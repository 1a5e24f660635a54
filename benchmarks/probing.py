"""Time the two halves of tomlens.probe: fitting beside scikit-learn, collecting beside a cache.

scikit-learn fits one head after another, on whichever number of threads suits it. run_with_cache
gets batches of like lengths, a name filter, no gradients, and stops before the unembedding.
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from workload import MODELS, compare, describe_machine, timed

import tomlens
from tomlens.methods.probes.solver import logistic
from tomlens.stories.statement import label_of

HEADS, ITEMS, UNITS = 480, 320, 64
TARGETS = {"oracle": (2, 10), "protagonist": (2, 10), "joint": (4, 1)}


def loop(features: np.ndarray, labels: np.ndarray, threads: int, **options: Any) -> np.ndarray:
    with threadpool_limits(threads):
        fits = [LogisticRegression(max_iter=1000, **options).fit(x, labels) for x in features]
    return np.array([fit.coef_.ravel() for fit in fits])


def time_fitting(name: str, features: np.ndarray, labels: dict[str, Any], repeats: int) -> None:
    for target, (classes, c) in TARGETS.items():
        y = np.array(labels[target])
        ours = partial(logistic, torch.from_numpy(features), torch.from_numpy(y), classes, c)
        rows = ours().weights.numpy()
        weights = (rows if classes > 2 else np.diff(rows, axis=1)).reshape(len(features), -1)
        # Its default tolerance, which is what is timed, stops short of the optimum.
        exact = loop(features.astype(float), y, 1, C=c, tol=1e-8, solver="newton-cholesky")
        lengths = np.linalg.norm(weights, axis=1) * np.linalg.norm(exact, axis=1)
        cosine = ((weights * exact).sum(1) / lengths).min()
        peers = [partial(loop, features, y, n, C=c) for n in {1, torch.get_num_threads()}]
        print(f"| {name} | {target} | {compare(ours, peers, repeats)} | {cosine:.5f} |", flush=True)


def made_up() -> tuple[np.ndarray, dict[str, Any]]:
    """Normal noise, with a signal that grows from nothing in the first head."""
    rng, joint = np.random.default_rng(0), np.tile([3, 0, 1, 2], ITEMS // 4)
    signal = (
        rng.normal(size=(HEADS, 4, UNITS))[:, joint] * np.linspace(0, 0.2, HEADS)[:, None, None]
    )
    features = (signal + rng.normal(size=signal.shape)).astype(np.float32)
    return features, {"oracle": joint // 2, "protagonist": joint % 2, "joint": joint}


@torch.no_grad()
def cached(model: Any, texts: list[str], size: int) -> np.ndarray:
    names = [f"blocks.{layer}.attn.hook_z" for layer in range(model.cfg.n_layers)]
    lengths = [model.to_tokens(text).shape[1] for text in texts]
    order, values = np.argsort(lengths), {}
    for batch in np.array_split(order, -(-len(texts) // size)):
        tokens = model.to_tokens([texts[n] for n in batch], padding_side="right")
        _, cache = model.run_with_cache(tokens, names_filter=names, stop_at_layer=len(names))
        for row, n in enumerate(batch):
            values[n] = torch.stack([cache[name][row, lengths[n] - 1] for name in names])
    return torch.stack([values[n] for n in range(len(texts))]).cpu().numpy()


def time_collecting(statements: list[tomlens.Statement], device: str, repeats: int) -> None:
    model, texts = (
        tomlens.load_model(MODELS[1], device=device, dtype="float32"),
        [s.text for s in statements],
    )
    ours = partial(tomlens.activations, model, site="head", engine="fast", progress=False)
    difference = np.abs(ours(texts[:8]).values - cached(model, texts[:8], 8)).max()
    size = min((4, 8, 16), key=lambda size: timed(cached, model, texts[:64], size)[0])
    row = compare(partial(ours, texts), [partial(cached, model, texts, size)], repeats)
    print("\n| Statements | Peer's batch | tomlens | Peer | Ratio (range) | Largest difference |")
    print(f"|---|---|---|---|---|---|\n| {len(texts)} | {size} | {row} | {difference:.0e} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bigtom", nargs="?", help="bigtom.csv; by default it is downloaded")
    parser.add_argument("--only", choices=["fitting", "collecting"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    statements = tomlens.read_benchmark("bigtom", args.bigtom).statements()

    print(describe_machine())
    if args.only != "collecting":
        fit = [statement for statement in statements if statement.split == "fit"]
        model = tomlens.load_model(
            "HuggingFaceTB/SmolLM2-360M-Instruct", device=args.device, dtype="float32"
        )
        values = tomlens.activations(model, fit, "head", progress=False).values
        real = np.ascontiguousarray(values.reshape(ITEMS, HEADS, UNITS).swapaxes(0, 1))
        labels = {target: [label_of(s, target) for s in fit] for target in TARGETS}
        print("\n| Features | Target | tomlens | scikit-learn | Ratio (range) | Least cosine |")
        print("|---|---|---|---|---|---|")
        time_fitting("SmolLM2-360M", real, labels, args.repeats)
        time_fitting("Normal noise", *made_up(), args.repeats)
    if args.only != "fitting":
        time_collecting(statements[:200], args.device, args.repeats)


if __name__ == "__main__":
    main()
