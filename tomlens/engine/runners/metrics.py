"""The metrics, which turn a model's logits into one score for each pass, and their input.

A *pass* is one run of the model on a prompt, perhaps under patches. A prompt comes with *options*,
the continuations to score, each of one or more tokens. Usually there are two: the right *answer*,
and the *foil* that it is compared with. Either may be a set of options, whose probabilities add. A
runner (the code that runs the model) hands each metric a `Readout`, from which it takes the logits
that it needs.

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
        answers: The token ids of all options: the acceptable answers, and then the foils.
        accepted: How many of those are acceptable answers.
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
        self.answers, self.accepted = answers, item.accepted
        # The indices of the answers and of the foils. An item with one option has it as both.
        self.sides = range(item.accepted), range(min(item.accepted, len(answers) - 1), len(answers))
        self._logits_at = logits_at
        self._clean_logits = clean_logits

    def __getitem__(self, index: object) -> NoReturn:
        raise TomlensError(
            "A metric gets a readout, not logits. Its .logits are [batch, vocab], at the last "
            "prompt token: lambda out: out.logits[:, out.answer[0]]."
        )

    @property
    def answer(self) -> tuple[int, ...]:
        """The token ids of the answer, if there is only one."""
        return self._only("answer", self.sides[0])

    @property
    def foil(self) -> tuple[int, ...]:
        """The token ids of the foil, if there is only one."""
        return self._only("foil", self.sides[1])

    def _only(self, name: str, options: range) -> tuple[int, ...]:
        if len(options) > 1:
            raise TomlensError(
                f"The metric reads .{name}, but this pair has {len(options)} of them. Use "
                f".{name}_logprobs, in which they are added, or .answers and .accepted."
            )
        return self.answers[options[0]]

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
        """The log-probability of each token of the answer. Their sum is that of the whole.

        For a set it is the log-probability that each next token keeps the reply within the set.
        """
        return self._by_token(self.sides[0])

    @property
    def foil_logprobs(self) -> Float[Tensor, "batch foil_token"]:
        """As `answer_logprobs`, for the foil."""
        return self._by_token(self.sides[1])

    def option_logprobs(self, option: int) -> Float[Tensor, "batch token"]:
        """The log-probability of each token of the option with this index."""
        first = self._first_logprobs[:, self.answers[option][0], None]
        return torch.cat([first, self.later_logprobs[option]], dim=1)

    def difference(self, lengths: Sequence[int]) -> Float[Tensor, " batch"]:
        """The log-probability of the answers minus the foils', in so many tokens of each option."""
        answer, foil = (self._added(options, lengths) for options in self.sides)
        return answer - foil

    def _added(self, options: range, lengths: Sequence[int]) -> Float[Tensor, " batch"]:
        """The log of the summed probabilities of these options, each cut to its length.

        It is relative to the last option's first token, which needs no other rows of logits.
        """
        scores = []
        for index in disjoint([self.answers[n][: lengths[n]] for n in options]):
            n = options[index]
            score = self.first_logits[:, n] - self.first_logits[:, -1]
            if lengths[n] > 1:
                score = score + self.later_logprobs[n][:, : lengths[n] - 1].sum(1)
            scores.append(score)
        return _log_sum(scores)

    def _by_token(self, options: range) -> Float[Tensor, "batch token"]:
        if len(options) == 1:
            return self.option_logprobs(options[0])
        lengths = range(1, max(len(self.answers[n]) for n in options) + 1)
        so_far = torch.stack([self._added(options, [n] * len(self.answers)) for n in lengths], 1)
        return so_far.diff(prepend=-self._first_logprobs[:, self.answers[-1][0], None])

    @cached_property
    def _first_logprobs(self) -> Float[Tensor, "batch vocab"]:
        return self.logits.log_softmax(-1)

    @cached_property
    def first_logits(self) -> Float[Tensor, "batch answer"]:
        """The logit of each option's first token."""
        # Between answers the normaliser cancels, so their rows of the unembedding are enough.
        return self._logits_at(slice(0, 1), [answer[0] for answer in self.answers])[:, 0]

    @property
    def first_difference(self) -> Float[Tensor, " batch"]:
        """The logit of the answer's first token minus that of the foil's."""
        return self.difference([1] * len(self.answers))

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


def disjoint(options: Sequence[tuple[int, ...]]) -> list[int]:
    """Return the indices of the options whose probabilities can be added.

    That leaves out a repeat, and an option that another begins: the shorter one includes it.
    """
    return [
        index
        for index, option in enumerate(options)
        if option not in options[:index]
        and not any(len(o) < len(option) and option[: len(o)] == o for o in options)
    ]


def _log_sum(logprobs: list[Tensor]) -> Float[Tensor, " batch"]:
    return torch.stack(logprobs).logsumexp(0) if logprobs[1:] else logprobs[0]


def logit_diff(out: Readout) -> Float[Tensor, " batch"]:
    """The log-probability of the whole answer minus that of the whole foil."""
    return out.difference(list(map(len, out.answers)))


def margin(out: Readout) -> Float[Tensor, " batch"]:
    """As `logit_diff`, but over equally many words of both answers.

    Its sign decides whether the model is right, so that an answer does not lose by having more
    words.
    """
    return out.difference(out.compared)


def answer_mass(out: Readout) -> Float[Tensor, " batch"]:
    """The probability that the next token begins any of the answers."""
    return out.logits.softmax(-1)[:, list({answer[0] for answer in out.answers})].sum(1)


def mean_logit_diff(out: Readout) -> Float[Tensor, " batch"]:
    """The answer's mean log-probability per token minus the foil's.

    In a set, each string's probability per token is added.
    """
    answer, foil = (_log_sum([out.option_logprobs(n).mean(1) for n in side]) for side in out.sides)
    return answer - foil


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
