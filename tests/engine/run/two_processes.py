"""The program that test_processes starts twice: some calls, then the command line."""

import os
import signal
import sys

import pytest

import tomlens
from tomlens.cli.main import main
from tomlens.engine.fast.budget import Budget
from tomlens.engine.fast.runner import FastRunner

swept, score_chunk, make = [], FastRunner._score_chunk, Budget.__init__


def count_and_perhaps_die(self, jobs, *rest):
    if len(jobs[0].passes) > 15:  # a sweep, and not an evaluation or the check
        if len(swept) == int(os.environ.get("DIE_AFTER", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        swept.append(len(jobs))
        print("swept a pair", flush=True)
    return score_chunk(self, jobs, *rest)


def calls(planted):
    model, pairs = planted.model, planted.pairs(5)
    texts = [pairs[0].clean] * 3
    return [
        tomlens.activations(model, pairs, "head").round(3).values.tolist(),
        tomlens.generate(model, texts, max_new_tokens=4, temperature=50),
        tomlens.evaluate(model, tomlens.stories.questions(pairs)).to_frame().to_json(),
    ]


if __name__ == "__main__":
    Budget.__init__ = lambda self, *given: make(self, *given) or setattr(self, "max_nodes", 1)
    planted = tomlens.planted.belief_model()
    alone = calls(planted)
    with tomlens.distributed():
        assert calls(planted) == alone
    with tomlens.distributed() as rank:
        with pytest.raises(tomlens.TomlensError, match="different texts"):
            tomlens.evaluate(planted.model, planted.pairs(2, seed=rank))
        with pytest.raises(tomlens.TomlensError, match="different texts"):
            tomlens.evaluate(planted.model, tomlens.stories.questions(planted.pairs(2, seed=rank)))
        print("the calls agree", flush=True)
        FastRunner._score_chunk = count_and_perhaps_die
        sys.argv[0] = "tomlens"
        main()
