"""From a model's logits to one score per pass."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NoReturn

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.errors import TomlensError, check_choice

# Logits at a slice of the scored places, for the given tokens or (None) the whole vocabulary.
# The places are the last prompt token, then each answer in turn, less its last token.
LogitsAt = Callable[[slice, list[int] | None], Float[Tensor, "batch place token"]]


class Readout:
    """What a metric may read of a batch of passes over one prompt, in float32.

    `answer` and `foil` are token ids. Everything else is computed when first read.
    """

    def __init__(
        self,
        answers: Sequence[tuple[int, ...]],
        logits_at: LogitsAt,
        clean_logits: Callable[[], Float[Tensor, " vocab"]],
        compared: Sequence[int] = (),
    ) -> None:
        self._compared = compared or list(map(len, answers))
        self.answer, self.foil, self.answers = answers[0], answers[-1], answers
        self._logits_at = logits_at
        self._clean_logits = clean_logits

    def __getitem__(self, index: object) -> NoReturn:
        raise TomlensError(
            "A metric gets a readout, not logits. Its .logits are [batch, vocab], at the last "
            "prompt token: lambda out: out.logits[:, out.answer[0]]."
        )

    @cached_property
    def logits(self) -> Float[Tensor, "batch vocab"]:
        """The logits at the last prompt token."""
        return self._logits_at(slice(0, 1), None)[:, 0]

    @cached_property
    def clean_logits(self) -> Float[Tensor, " vocab"]:
        """The logits at the last token of the unedited clean prompt."""
        return self._clean_logits()

    @property
    def answer_logprobs(self) -> Float[Tensor, "batch answer_token"]:
        return self._logprobs(self.answer, self._later[0])

    @property
    def foil_logprobs(self) -> Float[Tensor, "batch foil_token"]:
        return self._logprobs(self.foil, self._later[-1])

    def _logprobs(self, tokens: tuple[int, ...], later: Tensor) -> Float[Tensor, "batch token"]:
        return torch.cat([self.logits.log_softmax(-1)[:, tokens[0], None], later], dim=1)

    @cached_property
    def _first(self) -> Float[Tensor, "batch answer"]:
        # Between answers the normaliser cancels, so their rows of the unembedding are enough.
        return self._logits_at(slice(0, 1), [answer[0] for answer in self.answers])[:, 0]

    @property
    def _first_difference(self) -> Float[Tensor, " batch"]:
        return self._first[:, 0] - self._first[:, -1]

    @cached_property
    def _later(self) -> tuple[Tensor, ...]:
        """Log-probabilities of the tokens after the first, for each answer."""
        tokens = [token for answer in self.answers for token in answer[1:]]
        if tokens:
            logprobs = self._logits_at(slice(1, None), None).log_softmax(-1)
            picked = logprobs[:, :, tokens].diagonal(dim1=1, dim2=2)
        else:
            picked = self._first[:, :0]
        return picked.split([len(answer) - 1 for answer in self.answers], dim=1)


Metric = Callable[[Readout], Float[Tensor, " batch"]]


def logit_diff(out: Readout) -> Float[Tensor, " batch"]:
    return out._first_difference + out._later[0].sum(1) - out._later[-1].sum(1)


def margin(out: Readout) -> Float[Tensor, " batch"]:
    """What decides right and wrong: `logit_diff` over equally many words of both answers."""
    answer, foil = (out._later[n][:, : out._compared[n] - 1].sum(1) for n in (0, -1))
    return out._first_difference + answer - foil


def answer_mass(out: Readout) -> Float[Tensor, " batch"]:
    """The probability that the next token begins any of the answers."""
    return out.logits.softmax(-1)[:, list({answer[0] for answer in out.answers})].sum(1)


def mean_logit_diff(out: Readout) -> Float[Tensor, " batch"]:
    return out.answer_logprobs.mean(1) - out.foil_logprobs.mean(1)


def first_token(out: Readout) -> Float[Tensor, " batch"]:
    return out._first_difference


def probability(out: Readout) -> Float[Tensor, " batch"]:
    return answer_logprob(out).exp()


def kl(out: Readout) -> Float[Tensor, " batch"]:
    clean = out.clean_logits.log_softmax(-1)
    return (clean.exp() * (clean - out.logits.log_softmax(-1))).sum(-1)


def option_score(option: int, out: Readout) -> Float[Tensor, " batch"]:
    """An answer's log-probability, plus what all answers share."""
    return out._first[:, option] + out._later[option].sum(1)


def option_logprob(option: int, out: Readout) -> Float[Tensor, " batch"]:
    score = option_score(option, out)
    return score - out.logits.logsumexp(-1)


def answer_logprob(out: Readout) -> Float[Tensor, " batch"]:
    return out.answer_logprobs.sum(1)


def answer_logprobs(
    logits: Float[Tensor, "token vocab"], answers: Sequence[tuple[int, ...]]
) -> Float[Tensor, " token"]:
    tokens = torch.tensor([token for answer in answers for token in answer], device=logits.device)
    return -torch.nn.functional.cross_entropy(logits, tokens, reduction="none")


def top_token(out: Readout) -> Float[Tensor, " batch"]:
    """Its number, which float32 holds exactly; NaN where the logits are not finite."""
    best, token = out.logits.max(-1)
    return token + 0 * best


def top_option(out: Readout) -> Float[Tensor, " batch"]:
    """The same among the answers' first tokens."""
    best, option = out._first.max(-1)
    return best.new_tensor([answer[0] for answer in out.answers])[option] + 0 * best


METRICS: dict[str, Metric] = {
    metric.__name__: metric
    for metric in (logit_diff, mean_logit_diff, first_token, probability, kl)
}


def resolve_metric(metric: str | Metric) -> tuple[str, Metric]:
    if callable(metric):
        return getattr(metric, "__name__", type(metric).__name__), metric
    check_choice("metric", metric, METRICS)
    return metric, METRICS[metric]


def evaluated(metric: Metric, out: Readout, batch: int) -> Float[Tensor, " batch"]:
    scores = metric(out)
    if not isinstance(scores, Tensor) or scores.shape != (batch,):
        got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise TomlensError(
            f"The metric must return a tensor with one score for each of the {batch} rows of "
            f"its readout, but returned {got}."
        )
    return scores.float()


def measure(
    metrics: Sequence[Metric], out: Readout, batch: int
) -> Float[np.ndarray, "batch metric"]:
    return np.stack([evaluated(metric, out, batch).cpu().numpy() for metric in metrics], axis=1)


def check_finite(name: str, values: np.ndarray | Tensor, what: str = "a score") -> None:
    if not (values.isfinite() if isinstance(values, Tensor) else np.isfinite(values)).all():
        raise TomlensError(
            f"In {name}: {what} is not finite. In float16 that is usually overflow: load the "
            "model in bfloat16 or float32. Otherwise weaken the edits, or check your metric."
        )
