"""Generates text for the analyses that need a model's own words, and not just its scores.

The work goes through the scoring loop (`loop.py`), which shows progress, shares the prompts among
processes and saves finished ones to the checkpoint. The `Experiment` holds one call's model,
tokenizer, seed and loop. Each prompt comes as a `TokenPair`, the type for a tokenized pair of
prompts, of which only `clean` is continued.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.loop import Done
from tomlens.engine.run.scoring import pair_piece
from tomlens.engine.runners.jobs import Progress
from tomlens.engine.runners.sampling import Continuations
from tomlens.engine.text.tokens import TokenPair
from tomlens.errors import TomlensError


def generate_texts(
    experiment: Experiment,
    prompts: Sequence[TokenPair],
    max_new_tokens: int,
    temperature: float = 0.0,
) -> list[str]:
    """The continuation of each prompt: greedy, or sampled with the experiment's seed."""
    found = generate_tokens(experiment, prompts, max_new_tokens, temperature)
    both = zip(prompts, found, strict=True)
    return [experiment.encoder.continuation(one.clean.item.prompt, new) for one, new in both]


def generate_tokens(
    experiment: Experiment,
    prompts: Sequence[TokenPair],
    max_new_tokens: int,
    temperature: float = 0.0,
) -> list[list[int]]:
    """As `generate_texts`, as tokens. One that ended by itself has fewer than `max_new_tokens`."""
    check_room(experiment, prompts, max_new_tokens)
    runner, stops = experiment.runner, experiment.view.stop_tokens()
    items = [replace(prompt.clean.item, answers=()) for prompt in prompts]
    texts = [item.prompt for item in items]
    made = Continuations(texts, max_new_tokens, stops, temperature, experiment.seed)
    made.names = [prompt.name for prompt in prompts]

    def compute(todo: list[int], progress: Progress, done: Done) -> None:
        own = made.subset(todo)

        def receive(ended: Sequence[int]) -> None:
            done({todo[n]: np.array(own.tokens[n], np.int64) for n in ended})

        runner.generate([items[index] for index in todo], own, progress, receive)

    found = experiment.loop.run("generate", list(map(pair_piece, prompts)), compute, unit="texts")
    return [new.tolist() for new in found]


def check_room(experiment: Experiment, prompts: Sequence[TokenPair], max_new_tokens: int) -> None:
    """Refuse a prompt whose continuation would not fit into the model's context."""
    context = experiment.view.cfg.n_ctx
    for prompt in prompts:
        experiment.view.note_length(len(prompt.clean) + max_new_tokens)
        if len(prompt.clean) + max_new_tokens - 1 > context:
            raise TomlensError(
                f"In {prompt.name}: {len(prompt.clean)} tokens and {max_new_tokens} new ones "
                f"pass the model's context of {context}. Shorten one of them."
            )
