"""`generate`: continue prompts, with or without edits."""

from collections.abc import Iterable
from typing import Unpack

from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.generation import generate_texts
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import TomlensError, as_list, check_count, check_number
from tomlens.stories.pair import Pair


@public_method(without=["metric"])
def generate(
    model: Model,
    prompts: str | Iterable[str],
    *,
    max_new_tokens: int = 20,
    temperature: float = 0.0,
    pairs: Iterable[Pair] | None = None,
    **options: Unpack[RunOptions],
) -> list[str]:
    """The continuation of each prompt, up to its end-of-text token. Batched, with a KV cache.

    Args:
        temperature: 0 is greedy. Above it, tokens are sampled with `seed`.
        pairs: Where edits name spans: the pairs that the prompts come from.
        engine: "reference" runs each prompt alone, with no cache.
    """
    check_count("max_new_tokens", max_new_tokens)
    check_number("temperature", temperature)
    if temperature < 0:
        raise TomlensError(f"temperature is {temperature}. Use 0 for greedy, or more to sample.")
    texts = as_list(prompts)
    if not texts:
        raise TomlensError("There are no prompts. Give a text, or a list of them.")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TomlensError(f"Prompt {index} is a {type(text).__name__}. Give it as text.")
    experiment = Experiment(model, **options)
    lone = [experiment.encoder.lone(str(text), f"prompt {n}") for n, text in enumerate(texts)]
    return generate_texts(experiment, experiment.place(lone, pairs), max_new_tokens, temperature)
