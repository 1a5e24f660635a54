"""Perplexity on ordinary text, which shows whether an edit damages the model in general.

An *edit* is a change to the model's computation, such as an ablation or a steering vector. The
studies that steer or ablate a model use `PerplexityScorer` on *neutral* texts, which have nothing
to do with their task. A *setting* is one set of edits under which all the texts are scored.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from tomlens.edits.base import Edits
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.scoring import pair_piece, plain_job, score_jobs
from tomlens.engine.runners.jobs import Item
from tomlens.engine.runners.metrics import answer_logprob
from tomlens.engine.text.prompt_format import Format
from tomlens.engine.text.tokens import Encoder, TokenPair
from tomlens.errors import TomlensError, as_list

# This many tokens at the start of a text are its prompt. The rest is scored as the model's reply,
# so edits that act on a reply, as steering does by default, act on it.
N_PROMPT = 4


class PerplexityScorer:
    """Scores a fixed set of texts under any number of edits.

    Creating it checks the texts and tokenizes them with no chat template. It runs no forward pass.
    """

    def __init__(self, experiment: Experiment, texts: Iterable[str]) -> None:
        self._experiment = experiment
        encoder = Encoder(experiment.view, Format(bos=experiment.encoder.format.bos))
        self._texts, prompts = as_list(texts), []
        if not self._texts:
            raise TomlensError("There are no neutral texts. Give at least one.")
        for index, text in enumerate(self._texts):
            name = f"neutral text {index}"
            whole = encoder.lone(text, name).clean if isinstance(text, str) else None
            if whole is None or len(whole) <= N_PROMPT:
                raise TomlensError(f"The {name} is {text!r}. Give text of over {N_PROMPT} tokens.")
            tokens = whole.item.prompt
            item = Item(tokens[:N_PROMPT], (tokens[N_PROMPT:],))
            prompt = replace(whole, item=item, sentences=[])
            # The engine takes pairs of prompts, so a single text fills both places.
            prompts.append(TokenPair(prompt, prompt, name))
        self._prompts = experiment.place(prompts)

    def read(self, settings: Sequence[Edits]) -> xr.Dataset:
        """The summed `loss` of each text under each set of edits, and how many `tokens` it has."""
        placed = [self._experiment.binder.place(self._prompts, edits) for edits in settings]
        jobs = [plain_job([one.clean.item for one in text]) for text in zip(*placed, strict=True)]
        pieces = [pair_piece(prompt, len(settings)) for prompt in self._prompts]
        scores = score_jobs(
            self._experiment, "perplexity", pieces, jobs.__getitem__, [answer_logprob]
        )
        tokens = [len(prompt.clean.item.answers[0]) for prompt in self._prompts]
        loss = ("text", "text_setting"), -np.stack(scores)[..., 0]
        return xr.Dataset({"loss": loss, "tokens": ("text", tokens)}, {"text": self._texts})
