import gc
import os
from functools import cache
from pathlib import Path

import pandas as pd
import pytest
import torch

import tomlens
from tests import samples, tiny
from tomlens.stories.benchmarks import catalogue

# Where the shared models are. `make test-gpu` sets it to "cuda".
DEVICE = os.environ.get("TOMLENS_TEST_DEVICE", "cpu")
CLASSES = ["bridge", "hooked"] if tiny.HAS_HOOKED else ["bridge"]
ANY = [(name, "bridge") for name in tiny.ARCHITECTURES]
if tiny.HAS_HOOKED:
    # Version 4 runs them all. Here the most unlike stand for the rest, except in `every_model`.
    ANY = [("llama", "bridge"), *((name, "hooked") for name in ("gpt2", "qwen3", "gemma2", "neox"))]
# The others wait for `make test-slow`. `every_model` always has them all.
USUAL = {("gpt2", CLASSES[-1]), ("llama", "bridge"), ("gemma2", CLASSES[-1])}
ANY = [pytest.param(one, marks=[] if one in USUAL else pytest.mark.slow) for one in ANY]


def pytest_configure():
    if DEVICE.startswith("cuda") and not torch.cuda.is_available():
        raise pytest.UsageError(
            f"These tests need a CUDA GPU, and torch {torch.__version__} finds none. Check that "
            "nvidia-smi lists one, and that this torch is a build for CUDA."
        )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Runs the longest tests first, so that no core waits for one of them at the end."""
    items.sort(key=lambda item: not all(map(item.get_closest_marker, ("slow", "pretrained"))))


def pytest_collection_finish():
    """Spares the garbage collector from walking through all imported modules again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """A new tiny model, for tests that change it."""

    def build(architecture, kind="bridge", dtype="float32", **tokenizer_options):
        folder = tmp_path_factory.mktemp(architecture)
        if kind == "hooked":
            return tiny.make_hooked(architecture, folder).to(DEVICE, print_details=False)
        tiny.save_model(architecture, folder, **tokenizer_options)
        return tomlens.load_model(folder, device=DEVICE, dtype=dtype)

    return build


@pytest.fixture(scope="session")
def shared(build):
    return cache(build)


@pytest.fixture(scope="session", params=CLASSES)
def kind(request):
    return request.param


@pytest.fixture(params=tiny.ARCHITECTURES)
def every_model(request, shared, kind):
    return shared(request.param, kind)


@pytest.fixture(params=ANY, ids="-".join)
def any_model(request, shared):
    return shared(*request.param)


@pytest.fixture
def model(shared, kind):
    """Llama, with grouped-query attention."""
    return shared("llama", kind)


@pytest.fixture
def no_passes(model):
    """Fails the test if the model runs at all."""

    def refuse(*_):
        pytest.fail("the model ran before the input was refused")

    handle = model.embed.register_forward_pre_hook(refuse)
    yield
    handle.remove()


@pytest.fixture(scope="session")
def gpt2():
    return tomlens.load_model("gpt2", device=DEVICE)


@pytest.fixture(scope="session")
def results(shared):
    """One result of each kind and shape."""
    model, pairs = shared("llama", "bridge"), samples.transfers(8)
    heads = tomlens.patch(model, pairs, "head")
    return {
        "heads": heads,
        "tokens": tomlens.patch(model, pairs, "resid"),
        "layers": tomlens.patch(model, pairs, "mlp", at="last"),
        "heads by span": tomlens.patch(model, pairs, "v", at="spans", layers=[0, 2]),
        "ceiling": tomlens.patch(model, samples.UNEQUAL, "resid"),
        "difference": heads - tomlens.patch(model, tomlens.stories.control(pairs, "other"), "head"),
        "evaluation": tomlens.evaluate(model, pairs),
        "validation": tomlens.validate(model, [(1, 0), (2, 3)], pairs, n_random=3),
    }


@pytest.fixture(scope="session")
def planted():
    return tomlens.planted.belief_model(device=DEVICE)


@pytest.fixture(scope="session")
def planted_probes(planted):
    return tomlens.probe(planted.model, tomlens.stories.statements(planted.pairs(40)), "joint")


@pytest.fixture(scope="session")
def rescue(planted, planted_probes):
    """A study on the planted model once it is biased towards reality, which steering can undo."""
    model, pairs = planted.model, planted.pairs(40)
    photographs = tomlens.stories.control(pairs, "photograph")
    bias = tomlens.contrast_steering(model, pairs, [planted.heads[-1]], alpha=-0.75)
    with tomlens.intervene(model, bias):
        return tomlens.evaluate_steering(
            model,
            planted_probes,
            tomlens.stories.questions(pairs),
            k=[1, 2],
            alpha=[0.1, 2, 20],
            generation=True,
            others={"photograph": tomlens.stories.questions(photographs)},
        )


@pytest.fixture(scope="session")
def data():
    """The folder of a published set, by its name."""
    root = Path(os.environ.get("TOMLENS_DATA", Path(__file__).parents[2] / "shared" / "data"))

    def folder(name):
        if not (root / name).is_dir():
            pytest.skip(f"needs {name}/ in the folder that TOMLENS_DATA names")
        return root / name

    return folder


@pytest.fixture(scope="session")
def bigtom_csv(data):
    return data("bigtom") / "bigtom.csv"


@pytest.fixture(scope="session")
def lookback():
    return tomlens.planted.lookback_model(device=DEVICE)


@pytest.fixture
def small_chunks(monkeypatch):
    """Limits the tokens that the fast engine takes at a time."""
    from tomlens.engine.fast.budget import Budget

    def limit(nodes):
        make = Budget.__init__
        monkeypatch.setattr(
            Budget, "__init__", lambda self, *a: make(self, *a) or setattr(self, "max_nodes", nodes)
        )

    return limit


@pytest.fixture(scope="session")
def readers(build):
    """Two tiny models, with room for long texts and whole tokens for their common words."""
    corpus = [dialogue.text for dialogue in tomlens.stories.negotiations(40)]
    corpus += [f"{a.question} {a.answer}" for d in tomlens.stories.negotiations(8) for a in d.asks]
    corpus += [pair.clean + pair.corrupt for pair in tomlens.stories.false_belief(16)]
    corpus += [pair.clean + pair.corrupt for pair in tomlens.behaviour.pairs("private", n=4)]
    return [build(name, context=2048, corpus=corpus) for name in ("llama", "gpt2")]


@pytest.fixture
def user_files(tmp_path, monkeypatch):
    """The user's own files, and invented rows in the layouts of the published sets."""
    monkeypatch.chdir(tmp_path)
    rows = [
        [item, cue, f"{kind} Belief", f"{item} {cue} {words}. It is in the ___.", answer]
        for item in ("Anna", "Ben", "Cara", "Dan")
        for cue in ("naps", "reads")
        for kind, words, answer in [("False", "outside", "box"), ("True", "nearby", "bag")]
    ]
    table = pd.DataFrame(rows, columns=["item", "cue", "condition", "text", "answer"])
    table.to_csv("stimuli.csv", index=False)
    table.query("cue == 'naps'").to_excel("stories.xlsx", index=False)
    samples.write_bigtom(Path("bigtom.csv"), map(samples.bigtom_row, range(4)))
    story = "1 The key is in the box.\n2 Al exited the den.\n3 Bo moved the key to the bag.\n4 "
    asked = {
        "memory": ("Where was the key at the beginning?", "box"),
        "first_order_0_no_tom": ("Where will Bo look for the key?", "bag"),
        "second_order_0_tom": ("Where does Bo think that Al searches for the key?", "box"),
        "reality": ("Where is the key really?", "bag"),
        "first_order_1_tom": ("Where will Al look for the key?", "box"),
        "second_order_1_tom": ("Where does Al think that Bo searches for the key?", "box"),
    }
    Path("test.txt").write_text("".join(f"{story}{q}\t{a}\t1\n" for q, a in asked.values()))
    Path("test.trace").write_text("".join(f"enter,{kind},false_belief\n" for kind in asked))
    monkeypatch.setattr(catalogue, "download", lambda _: tmp_path)
