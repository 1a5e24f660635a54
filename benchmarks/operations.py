"""Count the tensor operations that a sweep would issue on a GPU. It needs no GPU.

Python takes about 10 µs to issue one, so too many leave a GPU idle. The model has the depth and the
heads of a published shape but is narrow, and its batches are those that the real shape would get.
Views, such as slices, start no kernel and are counted apart. A wait is a copy between host and
device, in either direction: it holds Python up until the device has caught up.
"""

import argparse
import os
import warnings
from collections import Counter
from copy import copy
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from workload import SHAPES, SWEEPS, make_pairs, random_model

import tomlens
from tomlens.engine.fast.budget import Budget
from tomlens.engine.fast.device import pretend_gpu

NARROW = {"intermediate_size": 8, "head_dim": 2, "vocab_size": 512}
# Operations that read a number from the device, or send it a list. On a CPU they copy nothing.
WAITS = ("_local_scalar_dense", "nonzero", "equal", "masked_select", "lift_fresh")


class Operations(TorchDispatchMode):
    """Counts what reaches torch's dispatcher."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        self.counts["views" if op.is_view or name == "_unsafe_view" else "operations"] += 1
        self.counts["waits"] += name in WAITS
        if "scaled_dot_product" in name:
            # Only the count matters, and attention is the one part that narrowing leaves slow.
            return torch.zeros_like(args[0]), args[0].new_zeros(args[0].shape[:-1])
        return op(*args, **kwargs or {})


class Downloads(TorchFunctionMode):
    """Counts the copies to the host, which on a CPU never reach the dispatcher."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts["waits"] += func in (torch.Tensor.cpu, torch.Tensor.tolist)
        return func(*args, **kwargs or {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="8B", choices=list(SHAPES))
    parser.add_argument("--sweeps", nargs="+", default=list(SWEEPS)[:2], choices=list(SWEEPS))
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--free", type=float, default=64, help="GB that the weights leave free")
    args = parser.parse_args()
    warnings.simplefilter("ignore", tomlens.TomlensWarning)

    os.environ["TOMLENS_HALF"] = "native"  # as on a GPU
    real, pairs, make = SHAPES[args.shape], make_pairs(args.pairs), Budget.__init__
    narrow = real | NARROW | {"hidden_size": real["num_attention_heads"]}
    model = random_model(narrow, "cpu", getattr(torch, args.dtype))
    tomlens.patch(model, pairs[:1], "head", layers=0, progress=False)  # the check on first use

    def real_budget(budget: Budget, view: Any, *more: Any) -> None:
        wide = copy(view)
        wide.cfg = copy(view.cfg)
        wide.cfg.d_model, wide.cfg.d_mlp = real["hidden_size"], real["intermediate_size"]
        wide.cfg.d_head = real["head_dim"]
        make(budget, wide, *more)

    print("| Sweep | Operations | With views | Waits |", "|---|---|---|---|", sep="\n")
    for label in args.sweeps:
        (site, at), counts = SWEEPS[label], Counter[str]()
        budget = patch.object(Budget, "__init__", real_budget)
        with pretend_gpu(args.free * 1e9), budget, Downloads(counts), Operations(counts):
            tomlens.patch(model, pairs, site, at=at, engine="fast", progress=False)
        found = counts["operations"], counts["operations"] + counts["views"], counts["waits"]
        print(f"| {label} |", *(f"{count:,} |" for count in found), flush=True)


if __name__ == "__main__":
    main()
