"""All behavioural tests, by the name that users give to `behaviour.run` and `behaviour.pairs`.

Each value is a `Test` (see `trials.py`), defined in the module that describes that test.
"""

from tomlens.studies.behaviour.tasks import (
    absent,
    corrupted,
    hints,
    private,
    reveal,
    scaffold,
    strategy,
)

TESTS = {
    "reveal": reveal.TEST,
    "absent_speaker": absent.TEST,
    "private": private.TEST,
    "scaffold": scaffold.TEST,
    "hints": hints.TEST,
    "corrupted_reasoning": corrupted.TEST,
    "strategy": strategy.TEST,
}
