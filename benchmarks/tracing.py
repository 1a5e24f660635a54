"""Time costom.trace beside a plain loop over layers, questions and options.

The loop runs the encoder once for each dialogue, and one decoder pass for each option, which
unembeds only the scored tokens. It is timed on a sample of questions, and scaled to the bridge and
donor rows. tomlens is timed whole, with its plain-text and unpatched rows as well.
"""

import argparse
import random
from typing import Any

import torch
from workload import MODELS, describe_machine, timed

import tomlens
from tomlens.studies.costom.results.trace import traced


@torch.no_grad()
def choose(model: Any, text: str, states: torch.Tensor, ask: Any) -> int:
    n, lead, scores = states.shape[1], f"{text}\nQuestion: {ask.question}\nAnswer:", []

    def write(resid: torch.Tensor, hook: Any) -> torch.Tensor:
        return torch.cat([resid[:, :1], states[:, 1:], resid[:, n:]], 1)

    start = model.to_tokens(lead).shape[1]
    for option in ask.options:
        tokens = model.to_tokens(f"{lead} {option}")
        tokens[0, 1:n] = model.to_single_token("?")
        with model.hooks([("blocks.0.hook_resid_post", write)]):
            logits = model.original_model(tokens[:, :-1], logits_to_keep=tokens.shape[1] - start)
        scores.append(logits.logits[0].log_softmax(-1).gather(1, tokens[0, start:, None]).sum())
    return int(torch.stack(scores).argmax())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS[1])
    parser.add_argument("--dialogues", type=int, default=4)
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 2, 4, 8, 15, 24])
    parser.add_argument("--sample", type=int, default=12, help="questions that the loop answers")
    args = parser.parse_args()

    model, dialogues = (
        tomlens.load_model(args.model, dtype="float32"),
        tomlens.stories.negotiations(args.dialogues),
    )
    tomlens.generate(model, "Neither side is timed cold.", max_new_tokens=1)
    ours, trace = timed(tomlens.costom.trace, model, dialogues, layers=args.layers, progress=False)

    names = [f"blocks.{layer}.hook_resid_post" for layer in args.layers]
    with torch.no_grad():
        read = [timed(model.run_with_cache, d.text, names_filter=names) for d in dialogues]
    cells = [
        (index, y, place, ask)
        for index, dialogue in enumerate(dialogues)
        for y in range(len(names))
        for place, ask in enumerate(traced(dialogue))
    ]
    seconds = options = agreed = 0.0
    for index, y, place, ask in random.Random(0).sample(cells, args.sample):
        took, choice = timed(choose, model, dialogues[index].text, read[index][1][1][names[y]], ask)
        seconds, options = seconds + took, options + len(ask.options)
        agreed += choice == trace.data["choice"].values[index, y, 0, place]
    row = seconds / options * sum(len(cell[3].options) for cell in cells)
    encoding = sum(took for took, _ in read)
    print(describe_machine())
    print(f"tomlens {ours:.0f} s; {agreed:.0f} of {args.sample} choices agree")
    for name, theirs in {"bridge row": encoding + row, "and donor row": encoding + 2 * row}.items():
        print(f"The loop, {name}: {theirs:.0f} s, {theirs / ours:.1f}×")


if __name__ == "__main__":
    main()
