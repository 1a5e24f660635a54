"""`generate`: continue prompts, with or without edits.

*Edits* are changes to the model's computation, such as a steering vector or an ablation, and are
given as `edits=`. An edit may act only on a *span*, a named part of a prompt. Plain text has no
spans, so they are then looked up in the `Pair`s that the prompts come from.
"""

from collections.abc import Iterable, Mapping
from typing import Unpack

from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.generation import generate_texts
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import TomlensError, check_count, check_number
from tomlens.stories.conversation import Text, is_messages, list_prompts
from tomlens.stories.pair import Pair


@public_method(without=["metric"])
def generate(
    model: Model,
    prompts: Text | Iterable[Text],
    *,
    max_new_tokens: int = 20,
    temperature: float = 0.0,
    pairs: Iterable[Pair] | None = None,
    **options: Unpack[RunOptions],
) -> list[str]:
    """Continue each prompt, up to the end-of-text token. It runs in batches, with a KV cache.

    Args:
        model: The model, as `tomlens.load_model` returns it.
        prompts: A text or a list of messages, or several of those. A last message of the assistant
            is continued, and after any other the model writes a new turn.
        max_new_tokens: The greatest length of a continuation.
        temperature: 0 is greedy. Above it, tokens are sampled with `seed`.
        pairs: The pairs that the prompts come from. They are needed if the edits name spans
            other than turns.
        **options: The common arguments: see `tomlens.RunOptions`. With `engine="reference"`, each
            prompt runs alone and with no cache.

    Returns:
        The continuation of each prompt, without the prompt.

    Examples:
        >>> (reply,) = tomlens.generate(model, pairs[0].clean, max_new_tokens=1)
        >>> reply.strip() == pairs[0].answer
        True
    """
    check_count("max_new_tokens", max_new_tokens)
    check_number("temperature", temperature)
    if temperature < 0:
        raise TomlensError(f"temperature is {temperature}. Use 0 for greedy, or more to sample.")
    texts = list_prompts([prompts] if isinstance(prompts, Mapping) else prompts)
    if not texts:
        raise TomlensError("There are no prompts. Give a text, or a list of them.")
    for index, text in enumerate(texts):
        if not isinstance(text, str) and not is_messages(text):
            raise TomlensError(
                f"Prompt {index} is a {type(text).__name__}. Give it as text, or as messages."
            )
    experiment = Experiment(model, **options)
    lone = [experiment.encoder.lone(text, f"prompt {n}") for n, text in enumerate(texts)]
    return generate_texts(experiment, experiment.place(lone, pairs), max_new_tokens, temperature)
