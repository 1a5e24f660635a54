"""The greater-than task of Hanna, Pezzelle and Belinkov (2024), as pairs and a metric."""

import pandas as pd
import torch

import tomlens


def read(folder, tokenizer):
    """A pair's answer is the first year's last two digits, by which the metric knows them."""
    rows = pd.read_csv(folder / "greater_than_data.csv").itertuples()
    pairs = [tomlens.Pair(row.clean, row.corrupted, str(row.label), "0") for row in rows]
    years = torch.tensor([tokenizer(f"{year:02d}").input_ids[-1] for year in range(100)])

    def later_minus_earlier(out):
        start, chances = int(tokenizer.decode(out.answer)), out.logits.softmax(-1)[:, years]
        return chances[:, start + 1 :].sum(1) - chances[:, : start + 1].sum(1)

    return pairs, later_minus_earlier
