"""The sizes at which `evaluate_circuit` tests a circuit."""

from collections.abc import Iterable

from tomlens.errors import TomlensError, check_count


def choose_sizes(given: Iterable[int] | None, count: int, noun: str) -> list[int]:
    """Check the sizes that a user asks for, or choose them for `count` heads, nodes or edges."""
    if given is None:
        if noun != "edge":
            return sorted({count, *(2**n for n in range(count.bit_length()))})
        # Edges are many, and each run costs more, so only the five largest round sizes are run.
        steps = (digit * 10**n for n in range(len(str(count))) for digit in (1, 2, 5))
        return sorted({count, *(step for step in steps if step < count)})[-5:]
    sizes = list(given) if isinstance(given, Iterable) else [given]
    for size in sizes:
        check_count("A size", size)
    if not sizes or max(sizes) > count:
        raise TomlensError(
            f"sizes is {sizes}. Give numbers from 1 to {count}, the number of {noun}s."
        )
    return sorted(set(map(int, sizes)))
