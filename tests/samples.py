"""Pairs for the tiny models, and sweeps with known contents."""

from dataclasses import replace

import numpy as np
import xarray as xr

from tomlens import Pair, Sweep, stories

EQUAL = [
    Pair(
        "Anna puts the key in the box. Anna leaves. Anna thinks it is in the",
        "Anna puts the key in the bag. Anna stays. Anna thinks it is in the",
        "box",
        "bag",
        spans={"place": ("box", "bag"), "cue": ("leaves.", "stays."), "ask": "thinks it is"},
        meta={"wording": "short"},
    ),
    Pair(
        "Ben puts the coin in the jar. Ben stays. Ben thinks it is in the",
        "Cara puts the coin in the box. Ben leaves. Ben thinks it is in the",
        "red jar",
        "blue bags",
        spans={"place": ("jar", "box"), "cue": ("stays.", "leaves."), "ask": "thinks it is"},
        meta={"wording": "long"},
    ),
]
# Lengths differ both ways, and answers have one token or several.
UNEQUAL = [
    replace(
        EQUAL[0],
        clean="Anna puts the key in the box. Anna does not see this. Anna thinks it is in the",
        spans={"place": ("box", "bag"), "cue": ("does not see", "stays"), "ask": "thinks it is"},
        foil="bags",
    ),
    replace(
        EQUAL[1],
        corrupt="Cara then puts it in the red box. Ben leaves the room. Ben thinks it is in the",
        spans={"place": ("jar", "red box"), "cue": ("stays", "leaves the room"), "ask": "thinks"},
    ),
]


def transfers(n):
    """Token-aligned pairs, each with a control named "other"."""
    main = Pair(
        "{name} puts the key in the {place1} and then leaves. It is in the",
        "{name} puts the key in the {place2} and then stays. It is in the",
        "{place1}",
        "{place2}",
        spans={"place": ("{place1}", "{place2}"), "cue": ("leaves", "stays")},
    )
    other = replace(main, corrupt=main.corrupt.replace("key", "coin"))
    words = {"name": ["Anna", "Ben", "Cara"], "place": ["box", "bag", "jar", "room"]}
    return stories.from_template(replace(main, controls={"other": other}), words, n)


def made_up(kind, clean, corrupt, pairs=None, record=None, parts=None, **variables):
    """A result whose scores are given, with no model behind it."""
    n = len(clean)
    pairs = pairs or [Pair(f"a {i}", f"b {i}", "x", "y", group=f"g{i:03}") for i in range(n)]
    sides = {"clean": clean, "corrupt": corrupt, "clean_margin": clean, "corrupt_margin": corrupt}
    data = xr.Dataset(
        {name: ("pair", np.asarray(values, float)) for name, values in sides.items()} | variables,
        coords={"pair": range(n), "group": ("pair", [str(pair.group) for pair in pairs])},
    )
    base = {"model": "toy", "seed": 0, "engine": "fast", "metric": "logit_diff", "format": {}}
    base |= {"rounding_noise": None, "arguments": {}, "notes": [], "edits": []}
    return kind(data, pairs, base | (record or {}), parts)


def made_up_sweep(changes, gaps, pairs=None, direction="denoise"):
    """A head sweep in which patching moves the metric by `changes`, over pair, layer and head."""
    clean, corrupt = np.asarray(gaps) / 2, -np.asarray(gaps) / 2
    scores = corrupt + changes.T if direction == "denoise" else clean - changes.T
    layers = ("layer", range(changes.shape[1]), {"hook": "hook_z"})
    grid = xr.DataArray(
        scores.T,
        dims=("pair", "layer", "head"),
        coords={"layer": layers, "head": range(changes.shape[2])},
    )
    arguments = {"site": "head", "at": "last", "direction": direction, "ablation": None}
    return made_up(Sweep, clean, corrupt, pairs, {"arguments": arguments}, scores=grid)


def bigtom_row(number):
    """A made-up scenario in the layout of bigtom.csv."""
    return [
        f"Ada runs stall {number}. Ada wants tea. Ada fills the jar with salt. Ada believes the "
        "jar holds salt. A cook swaps the salt for rice.",
        "Ada sees the swap.",
        "Ada does not see the swap.",
        "Ada empties the jar.",
        "Ada salts the soup.",
        "Does Ada believe the jar holds salt or rice?",
        "What does Ada want?",
        "What will Ada do?",
        "Ada believes that the jar holds rice.",
        "Ada wants tea.",
        "Ada washes the jar.",
        "Ada believes the jar holds Maldon salt.",
        "Ada wants tea.",
        "Ada will use the jar.",
        "A bell rings.",
        "Ada hears the bell.",
        "Ada does not hear the bell.",
        "auto",
        "0",
    ]


def write_bigtom(path, rows):
    path.write_bytes("".join(";".join(row) + "\r\n" for row in rows).encode())
    return path
