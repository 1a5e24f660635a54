from functools import cache

import pytest

from tomlens import costom, stories


@pytest.fixture(scope="session")
def dialogues():
    return stories.negotiations(6)


@pytest.fixture(scope="session")
def talker(build):
    """A tiny model by architecture, whose tokenizer knows the dialogues' words."""
    known = stories.negotiations(60)
    corpus = [d.text for d in known] + [f"{a.question} {a.answer}" for d in known for a in d.asks]
    corpus.append("Question: Answer:")
    return cache(lambda architecture: build(architecture, context=700, corpus=corpus))


@pytest.fixture(scope="session")
def llama(talker):
    return talker("llama")


@pytest.fixture(scope="session")
def adapter(llama, dialogues):
    return costom.align(llama, dialogues, 1, steps=12, learning_rate=0.02, validation=0)
