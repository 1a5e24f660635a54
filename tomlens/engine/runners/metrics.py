"""The metrics, which turn a model's logits into one score for each pass, and their input.

A *pass* is one run of the model on a prompt, perhaps under patches. A prompt comes with *options*,
the continuations to score, each of one or more tokens. Usually there are two: the right *answer*,
and the *foil* that it is compared with. A runner (the code that runs the model) hands each metric a
`Readout`, from which it takes the logits that it needs.

`METRICS` lists those that a user can name as `metric=`. The others are used by tomlens's analyses.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.errors import RunError, TomlensError, check_choice

if TYPE_CHECKING:
    from tomlens.engine.runners.jobs import Item

# Returns the logits at a slice of the scored places, for the given tokens or (with None) the whole
# vocabulary. The scored places are the tokens that predict an answer's token: the last token of the
# prompt, and then the tokens of each answer in turn, without its last.
LogitsAt = Callable[[slice, list[int] | None], Float[Tensor, "batch place token"]]


class Readout:
    """What a metric is given: the output of a batch of passes over one prompt, in float32.

    Logits and log-probabilities are computed only when a metric first reads them.

    Attributes:
        answer: The token ids of the answer.
        foil: The token ids of the foil.
        answers: The token ids of all options, of which the answer is the first and the foil the
            last.
        compared: For each option, how many of its tokens decide right and wrong.
    """

    def __init__(
        self,
        item: "Item",
        logits_at: LogitsAt,
        clean_logits: Callable[[], Float[Tensor, " vocab"]],
    ) -> None:
        answers = item.answers
        self.compared = item.compared or list(map(len, answers))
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
        """The logits at the last token of the pair's clean prompt, when it runs with no patches."""
        return self._clean_logits()

    @property
    def answer_logprobs(self) -> Float[Tensor, "batch answer_token"]:
        """The log-probability of each token of the answer."""
        return self._logprobs(self.answer, self.later_logprobs[0])

    @property
    def foil_logprobs(self) -> Float[Tensor, "batch foil_token"]:
        """The log-probability of each token of the foil."""
        return self._logprobs(self.foil, self.later_logprobs[-1])

    def _logprobs(self, tokens: tuple[int, ...], later: Tensor) -> Float[Tensor, "batch token"]:
        return torch.cat([self.logits.log_softmax(-1)[:, tokens[0], None], later], dim=1)

    @cached_property
    def first_logits(self) -> Float[Tensor, "batch answer"]:
        """The logit of each option's first token."""
        # Between answers the normaliser cancels, so their rows of the unembedding are enough.
        return self._logits_at(slice(0, 1), [answer[0] for answer in self.answers])[:, 0]

    @property
    def first_difference(self) -> Float[Tensor, " batch"]:
        """The logit of the answer's first token minus that of the foil's."""
        return self.first_logits[:, 0] - self.first_logits[:, -1]

    @cached_property
    def later_logprobs(self) -> tuple[Tensor, ...]:
        """For each option, the log-probabilities of its tokens after the first."""
        tokens = [token for answer in self.answers for token in answer[1:]]
        if tokens:
            logprobs = self._logits_at(slice(1, None), None).log_softmax(-1)
            picked = logprobs[:, :, tokens].diagonal(dim1=1, dim2=2)
        else:
            picked = self.first_logits[:, :0]
        return picked.split([len(answer) - 1 for answer in self.answers], dim=1)


Metric = Callable[[Readout], Float[Tensor, " batch"]]


def logit_diff(out: Readout) -> Float[Tensor, " batch"]:
    """The log-probability of the whole answer minus that of the whole foil."""
    return out.first_difference + out.later_logprobs[0].sum(1) - out.later_logprobs[-1].sum(1)


def margin(out: Readout) -> Float[Tensor, " batch"]:
    """As `logit_diff`, but over equally many words of both answers.

    Its sign decides whether the model is right, so that an answer does not lose by having more
    words.
    """
    answer, foil = (out.later_logprobs[n][:, : out.compared[n] - 1].sum(1) for n in (0, -1))
    return out.first_difference + answer - foil


def answer_mass(out: Readout) -> Float[Tensor, " batch"]:
    """The probability that the next token begins any of the answers."""
    return out.logits.softmax(-1)[:, list({answer[0] for answer in out.answers})].sum(1)


def mean_logit_diff(out: Readout) -> Float[Tensor, " batch"]:
    """The answer's mean log-probability per token minus the foil's."""
    return out.answer_logprobs.mean(1) - out.foil_logprobs.mean(1)


def first_token(out: Readout) -> Float[Tensor, " batch"]:
    """The logit difference of the first tokens alone."""
    return out.first_difference


def probability(out: Readout) -> Float[Tensor, " batch"]:
    """The probability of the whole answer."""
    return answer_logprob(out).exp()


def kl(out: Readout) -> Float[Tensor, " batch"]:
    """The KL divergence from the unedited clean run to this one, at the last prompt token."""
    clean = out.clean_logits.log_softmax(-1)
    return (clean.exp() * (clean - out.logits.log_softmax(-1))).sum(-1)


def option_score(option: int, out: Readout) -> Float[Tensor, " batch"]:
    """An option's log-probability, up to an offset that all options share.

    Leaving the offset in saves computing the first token's logits for the whole vocabulary.
    """
    return out.first_logits[:, option] + out.later_logprobs[option].sum(1)


def option_logprob(option: int, out: Readout) -> Float[Tensor, " batch"]:
    """The log-probability of the option with this index."""
    return option_score(option, out) - out.logits.logsumexp(-1)


def answer_logprob(out: Readout) -> Float[Tensor, " batch"]:
    """The log-probability of the whole answer."""
    return out.answer_logprobs.sum(1)


def answer_logprobs(
    logits: Float[Tensor, "token vocab"], answers: Sequence[tuple[int, ...]]
) -> Float[Tensor, " token"]:
    """Return the log-probability of each token of the answers, from the logits that predict it."""
    tokens = torch.tensor([token for answer in answers for token in answer], device=logits.device)
    return -torch.nn.functional.cross_entropy(logits, tokens, reduction="none")


def top_token(out: Readout) -> Float[Tensor, " batch"]:
    """The id of the most likely next token, which float32 holds exactly.

    Adding `0 * best` makes it NaN where the logits are not finite.
    """
    best, token = out.logits.max(-1)
    return token + 0 * best


def top_option(out: Readout) -> Float[Tensor, " batch"]:
    """As `top_token`, among the first tokens of the options."""
    best, option = out.first_logits.max(-1)
    return best.new_tensor([answer[0] for answer in out.answers])[option] + 0 * best


METRICS: dict[str, Metric] = {
    metric.__name__: metric
    for metric in (logit_diff, mean_logit_diff, first_token, probability, kl)
}


def resolve_metric(metric: str | Metric) -> tuple[str, Metric]:
    """Return the name and the function of the metric that a user names or gives."""
    if callable(metric):
        return getattr(metric, "__name__", type(metric).__name__), metric
    check_choice("metric", metric, METRICS)
    return metric, METRICS[metric]


def evaluated(metric: Metric, out: Readout, batch: int) -> Float[Tensor, " batch"]:
    """Apply a metric, and check that it returns one score for each of the `batch` passes."""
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
    """Apply each metric to a readout of `batch` passes, and return the scores as an array."""
    return np.stack([evaluated(metric, out, batch).cpu().numpy() for metric in metrics], axis=1)


def check_finite(name: str, values: np.ndarray | Tensor, what: str = "a score") -> None:
    """Raise an error if any value is NaN or infinite. `name` says where, and `what` says what."""
    if not (values.isfinite() if isinstance(values, Tensor) else np.isfinite(values)).all():
        raise RunError(
            f"In {name}: {what} is not finite. In float16 that is usually overflow: load the "
            "model in bfloat16 or float32. Otherwise weaken the edits, or check your metric."
        )
