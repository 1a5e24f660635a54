"""How well a model predicts ordinary text, under any number of edits."""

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

# These tokens of a text are its prompt. The rest is scored, and steered as a reply is.
LEAD = 4


class PerplexityScorer:
    """Texts, checked and tokenized with no chat template. Nothing runs until `read`."""

    def __init__(self, experiment: Experiment, texts: Iterable[str]) -> None:
        self._experiment = experiment
        encoder = Encoder(experiment.view, Format(bos=experiment.encoder.format.bos))
        self._texts, prompts = as_list(texts), []
        if not self._texts:
            raise TomlensError("There are no neutral texts. Give at least one.")
        for index, text in enumerate(self._texts):
            name = f"neutral text {index}"
            whole = encoder.lone(text, name).clean if isinstance(text, str) else None
            if whole is None or len(whole) <= LEAD:
                raise TomlensError(f"The {name} is {text!r}. Give text of over {LEAD} tokens.")
            tokens = whole.item.prompt
            prompt = replace(whole, item=Item(tokens[:LEAD], (tokens[LEAD:],)), sentences=[])
            prompts.append(TokenPair(prompt, prompt, name))
        self._prompts = experiment.place(prompts)

    def read(self, settings: Sequence[Edits]) -> xr.Dataset:
        placed = [self._experiment.binder.place(self._prompts, edits) for edits in settings]
        jobs = [plain_job([one.clean.item for one in text]) for text in zip(*placed, strict=True)]
        pieces = [pair_piece(prompt, len(settings)) for prompt in self._prompts]
        scores = score_jobs(
            self._experiment, "perplexity", pieces, jobs.__getitem__, [answer_logprob]
        )
        tokens = [len(prompt.clean.item.answers[0]) for prompt in self._prompts]
        return xr.Dataset(
            {
                "loss": (("text", "text_setting"), -np.stack(scores)[..., 0]),
                "tokens": ("text", tokens),
            },
            {"text": self._texts},
        )
