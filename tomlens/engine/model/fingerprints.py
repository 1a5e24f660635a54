"""Hashes of data, functions and models, by which a checkpoint recognises the run that wrote it.

A checkpoint holds the finished work of an interrupted call. `engine/run/resuming.py` reuses that
work only if the new call's arguments and model have the same hashes, or *fingerprints*. Arguments
can include a user's own functions, such as a metric.

A function's hash covers its code, its helpers and the values that it reads. Anything that could
read the world outside, or that cannot be inspected, has no hash, and a run with it is never
resumed.
"""

import dis
import hashlib
import operator
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor

from tomlens.engine.model.threads import model_lock
from tomlens.engine.model.view import ModelView
from tomlens.private_names import persistent_buffers

_SCALARS = (bool, int, float, complex, str, bytes, range, slice, type(None), type(...))
_PLAIN = (*_SCALARS, np.generic, np.dtype, torch.dtype, torch.device)
# Libraries whose functions depend on their arguments alone, except for those in _IMPURE.
_PURE_LIBRARIES = {
    *("builtins", "cmath", "collections", "dataclasses", "einops", "functools", "itertools"),
    *("jaxtyping", "math", "numpy", "operator", "scipy", "tomlens", "torch", "typing"),
    operator.add.__module__,
}
# Names that read files or random numbers, or that can reach any other name.
_IMPURE = {
    *("open", "input", "exec", "globals", "vars", "getattr", "__import__", "__dict__"),
    *("random", "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("bernoulli", "multinomial", "normal", "poisson", "dropout", "Dropout", "distributions"),
    *("bernoulli_", "exponential_", "normal_", "random_", "uniform_"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "from_file", "memmap", "io", "hub"),
    "load_result",
}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Attributes that every class has, and that say nothing about what it computes.
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__annotations__", "__firstlineno__"}


class NoFingerprintError(Exception):
    """Raised for a value that cannot be hashed. Its text names that value for the user."""


def digest(value: Any) -> str:
    """Return a hash that is the same in every process for equal data and for equal functions."""
    found = hashlib.sha256()
    for piece in _Walk().pieces(value):
        found.update(piece.encode(errors="backslashreplace") if isinstance(piece, str) else piece)
        found.update(b"\0")
    return found.hexdigest()


def digest_model(view: ModelView) -> str:
    """Return a hash of every weight and setting, and of the tokenizer, but not of the name."""
    with model_lock(view.model):
        if view.has_user_hooks():
            raise NoFingerprintError("a hook of yours on the model")
        found, seen = [_settings(vars(getattr(view.root, "config", view.cfg)))], set[int]()
        for module in view.modules:
            # Of TransformerLens's modules only weights count: they also hold the last pass's state.
            is_wrapper = type(module).__module__.startswith("transformer_lens")
            is_offloaded = has_offloaded_params(module)
            with align_module_device(module, "cpu") if is_offloaded else nullcontext():
                buffers = [] if is_wrapper else persistent_buffers(module)
                tensors = [*module.parameters(False), *buffers]
                found += [digest(t) for t in tensors if id(t) not in seen or is_offloaded]
                seen.update(map(id, tensors))
            found += [] if is_wrapper else [_settings(vars(module))]
        tokenizer = view.model.tokenizer
        found.append(repr((sorted(tokenizer.get_vocab().items()), tokenizer.chat_template)))
        found.append(repr((tokenizer.bos_token_id, sorted(view.stop_tokens()))))
    return digest(found)


def _settings(attributes: Mapping[str, Any]) -> str:
    """Hash the attributes that are plain values, such as a norm's epsilon or a LoRA's scaling."""

    def is_plain(value: Any) -> bool:
        members = list(value.values()) if isinstance(value, dict) else value
        return all(map(is_plain, members)) if isinstance(members, list) else type(value) in _SCALARS

    incidental = ("name", "path", "device", "version", "training", "hook", "initialized")
    kept = (n for n, v in attributes.items() if is_plain(v) and not any(p in n for p in incidental))
    return digest({name: attributes[name] for name in sorted(kept) if attributes[name] != {}})


class _Walk:
    """One traversal of a value and all that it refers to. It notes objects, to end cycles."""

    def __init__(self) -> None:
        # Each object is kept, so that no other can take its id.
        self._seen: dict[int, tuple[int, Any]] = {}

    def pieces(self, value: Any, names: frozenset[str] = frozenset()) -> Iterator[Any]:
        """Yield the texts and bytes to hash for a value.

        `names` are the attributes that the function being hashed may read from a module.
        """
        if isinstance(value, _PLAIN):
            yield repr(value)
        elif isinstance(value, Tensor):
            if value.is_meta:
                raise NoFingerprintError("a tensor that is not in memory")
            yield f"{value.dtype} {tuple(value.shape)}"
            yield value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        elif isinstance(value, np.ndarray) and value.dtype != object:
            yield from (f"{value.dtype} {value.shape}", value.tobytes())
        elif isinstance(value, set | frozenset):
            yield from sorted(map(digest, value))
        elif isinstance(value, tuple):
            yield f"tuple of {len(value)}"
            for member in value:
                yield from self.pieces(member, names)
        elif isinstance(value, ModuleType):
            yield from self._module(value, names)
        elif id(value) in self._seen:
            yield f"again {self._seen[id(value)][0]}"
        else:
            self._seen[id(value)] = len(self._seen), value
            yield from self.pieces(self._members(value), names)

    def _members(self, value: Any) -> tuple[Any, ...]:
        """Return what an object consists of: its items, its code, or its class and attributes."""
        if isinstance(value, list | dict):
            members = value.items() if isinstance(value, dict) else value
            return *members, getattr(value, "default_factory", None)
        if isinstance(value, CodeType):
            # With no line numbers, so that a function may move within its file.
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, staticmethod | classmethod | property):
            return (value.fget if isinstance(value, property) else value.__func__,)
        if isinstance(value, FunctionType):
            return self._function(value)
        is_named = isinstance(value, type) or (callable(value) and hasattr(value, "__name__"))
        if not is_named:
            if not hasattr(value, "__dict__"):
                raise NoFingerprintError(f"a {type(value).__name__}")
            return type(value), vars(value)
        if isinstance(value, type) and not _is_installed(value.__module__):
            own = {name: one for name, one in vars(value).items() if name not in _BOOKKEEPING}
            return value.__bases__, {n: v for n, v in own.items() if callable(v) or n[:2] != "__"}
        # A library's class or compiled function, perhaps a method that is bound to a tensor.
        owner = getattr(value, "__self__", None)
        package = (
            getattr(value, "__module__", None) or type(value if owner is None else owner).__module__
        )
        _check_pure(package, value.__name__)
        bound = None if isinstance(owner, ModuleType) else owner
        return package, value.__name__, bound, getattr(value, "__wrapped__", None)

    def _function(self, function: FunctionType) -> tuple[Any, ...]:
        """Return what a function consists of: a library's by name, a user's by code and inputs."""
        try:
            cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
        except ValueError:
            raise NoFingerprintError(f"a variable of {function.__name__} with no value") from None
        package = function.__globals__.get("__name__", "")
        if _is_installed(package):
            _check_pure(package, function.__name__)
            return package, function.__qualname__, cells  # a decorator's cell holds the user's own
        steps = list(_instructions(function.__code__))
        names = frozenset(str(step.argval) for step in steps if step.opcode in dis.hasname)
        loaded = sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})
        imports = {"import" for step in steps if step.opname == "IMPORT_NAME"}
        if impure := names & _IMPURE or {"eval"} & set(loaded) or imports:
            raise NoFingerprintError(f"the use of {min(impure)} in {function.__name__}")
        read = tuple(function.__globals__.get(name) for name in loaded)
        defaults = function.__defaults__, function.__kwdefaults__, vars(function)
        return function.__code__, *self.pieces((cells, read, defaults), names)

    def _module(self, module: ModuleType, names: frozenset[str]) -> Iterator[Any]:
        """Yield a library's name or, for a module of the user's, all of its members too.

        A module can be passed on to other functions, so any member might be read.
        """
        yield module.__name__
        if _is_installed(module.__name__):
            _check_pure(module.__name__, "")
        elif id(module) not in self._seen:
            self._seen[id(module)] = len(self._seen), module
            for name, member in sorted(vars(module).items(), key=lambda named: named[0]):
                # Its imports from libraries are skipped: any function that uses one leads to it.
                home = getattr(member, "__module__", None) if callable(member) else None
                home = member.__name__ if isinstance(member, ModuleType) else home
                if name in names or not (name.startswith("__") or (home and _is_installed(home))):
                    yield from self.pieces((name, member), names)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode instructions of a function, and of the functions defined inside it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


def _is_installed(module: str) -> bool:
    """Whether a module belongs to Python or to an installed library, and not to the user."""
    root = module.partition(".")[0]
    path = getattr(sys.modules.get(root), "__file__", None) or ""
    return root in _PURE_LIBRARIES or root in sys.stdlib_module_names or path.startswith(_INSTALLED)


def _check_pure(module: str, name: str) -> None:
    """Refuse a library's function unless its result depends on its arguments alone."""
    if module.partition(".")[0] not in _PURE_LIBRARIES or name in _IMPURE:
        raise NoFingerprintError(f"{module}.{name}".rstrip("."))
