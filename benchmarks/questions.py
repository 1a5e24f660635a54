"""Time `evaluate` on ToMBench's four-option items beside one batched pass for each option.

The peer runs batches of like lengths with no gradients, and unembeds only the scored tokens.
"""

import argparse
import random
from functools import partial
from typing import Any

import numpy as np
import torch
from workload import MODELS, compare, describe_machine, timed

import tomlens
from tomlens.stories.question import INSTRUCTION, lead_in, orders, prompt


@torch.no_grad()
def last_states(model: Any, texts: list[str], size: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each text's tokens, and the final residual stream at them."""
    lengths, found = [model.to_tokens(text).shape[1] for text in texts], {}
    for batch in np.array_split(np.argsort(lengths), -(-len(texts) // size)):
        tokens = model.to_tokens([texts[n] for n in batch], padding_side="right")
        resid = model(tokens, stop_at_layer=model.cfg.n_layers)
        found |= {
            n: (tokens[row, : lengths[n]], resid[row, : lengths[n]]) for row, n in enumerate(batch)
        }
    return [found[n] for n in range(len(texts))]


@torch.no_grad()
def by_text(model: Any, questions: list[tomlens.Question], size: int) -> np.ndarray:
    starts = [model.to_tokens(lead_in(question)).shape[1] for question in questions]
    scores = np.empty((len(questions), 4))
    for option in range(4):
        texts = [f"{lead_in(question)} {question.options[option]}" for question in questions]
        runs = list(zip(starts, last_states(model, texts, size), strict=True))
        rows = torch.cat([resid[start - 1 : -1] for start, (_, resid) in runs])
        logprobs = model.unembed(model.ln_final(rows[None]))[0].log_softmax(-1)
        answers = [tokens[start:] for start, (tokens, _) in runs]
        picked = logprobs.gather(1, torch.cat(answers)[:, None]).split(list(map(len, answers)))
        scores[:, option] = [float(part.mean()) for part in picked]
    return margins(scores, [q.options.index(q.answer) for q in questions])


@torch.no_grad()
def by_letter(model: Any, questions: list[tomlens.Question], size: int) -> np.ndarray:
    """One pass for each rotation of the options."""
    letters, found = [model.to_single_token(f" {letter}") for letter in "abcd"], []
    for turn in range(4):
        texts = [prompt(q, orders(q)[turn], INSTRUCTION) for q in questions]
        rows = torch.stack([resid[-1] for _, resid in last_states(model, texts, size)])
        scores = model.unembed(model.ln_final(rows[None]))[0][:, letters].cpu().numpy()
        found.append(margins(scores, [orders(q)[turn].index(q.answer) for q in questions]))
    return np.stack(found, axis=1).ravel()


def margins(scores: np.ndarray, keys: list[int]) -> np.ndarray:
    return np.array([row[k] - np.delete(row, k).max() for row, k in zip(scores, keys, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tombench", nargs="?", help="its folder; by default it is downloaded")
    parser.add_argument("--items", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    four = [q for q in tomlens.read_benchmark("tombench", args.tombench) if len(q.options) == 4]
    # Drawn one by one, so hardly any share a story, which tomlens would compute once.
    questions = random.Random(0).sample(four, args.items)
    model = tomlens.load_model(MODELS[1], device=args.device, dtype="float32")

    print(f"{describe_machine()}\n{MODELS[1]}: {len(questions)} items\n")
    print("| Method | Peer's batch | tomlens | Peer | Ratio (range) | Largest difference |")
    print("|---|---|---|---|---|---|")
    for method, peer in {"text": by_text, "likelihood": by_letter}.items():
        ours = partial(tomlens.evaluate, model, method=method, engine="fast", progress=False)
        found = ours(questions[:8]).replies()["margin"]
        difference = np.abs(found - peer(model, questions[:8], 4)).max()
        size = min((2, 4, 8), key=lambda size: timed(peer, model, questions[:16], size)[0])
        row = compare(
            partial(ours, questions), [partial(peer, model, questions, size)], args.repeats
        )
        print(f"| `{method}` | {size} | {row} | {difference:.0e} |", flush=True)


if __name__ == "__main__":
    main()
