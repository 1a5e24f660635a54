"""The batched runner gives the reference's numbers, and takes only the shortcuts that are right."""

from contextlib import nullcontext
from functools import cache

import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from torch.utils.flop_counter import FlopCounterMode
from transformer_lens.model_bridge import TransformerBridge

import tomlens
from tests import families, tiny
from tests.samples import EQUAL, UNEQUAL, transfers
from tomlens import TomlensWarning
from tomlens.edits.sites import HOOKS, SCORES
from tomlens.engine.model.view import ModelView
from tomlens.engine.run import runner_choice
from tomlens.engine.runners import rows
from tomlens.engine.runners.batched import BatchedRunner
from tomlens.engine.runners.batching import Shortcuts
from tomlens.engine.runners.jobs import Copy, Hide, Item, Job, Pass, Patch, PlacedEdits, TokenEdit
from tomlens.engine.runners.metrics import METRICS
from tomlens.engine.runners.reference import ReferenceRunner
from tomlens.engine.runners.sampling import Continuations
from tomlens.engine.runners.shortcuts import find_shortcuts

NAMES = ["llama", "qwen3_5", "gemma4", "bloom", "opt350", "cohere"]
# The sites that are refused, or whose hooks do not act in every layer.
LACKING = {"qwen3_5": {"q"}, "gemma4": {"q", "k", "v", "pattern"}, "opt350": {"pattern"}}
PROMPT, SOURCE = tuple(range(2, 14)), (2, 3, 4, *range(20, 29))


@pytest.fixture(autouse=True)
def no_fast_engine(monkeypatch):
    monkeypatch.setattr(runner_choice, "_obstacle", lambda view: "this is a test")


@pytest.fixture(scope="module")
def family(tmp_path_factory, shared, kind):
    @cache
    def load(name):
        if name == "llama":
            return shared(name, kind)
        if tiny.HAS_HOOKED:
            pytest.skip("TransformerLens 3 lacks some of these families")
        folder, tokenizer = tmp_path_factory.mktemp(name), tiny.make_tokenizer()
        sizes = {"vocab_size": len(tokenizer)}
        if name == "bloom":
            config = transformers.BloomConfig(hidden_size=32, n_layer=4, n_head=4, **sizes)
        elif name == "gemma4":  # the last two of six layers borrow keys and values
            sizes |= {"num_hidden_layers": 6, "num_kv_shared_layers": 2}
            sizes["layer_types"] = ["sliding_attention", "full_attention"] * 3
            config = transformers.Gemma4TextConfig(
                **families.SIZES | families.FAMILIES[name][1] | sizes
            )
        else:
            return tomlens.load_model(families.save(name, folder))
        original = transformers.AutoModelForCausalLM.from_config(config)
        tiny.randomise(original).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return tomlens.load_model(folder)

    return load


def runners(model):
    view = ModelView(model)
    with pytest.warns(TomlensWarning, match="Using the slower batched engine: this is a test"):
        return runner_choice.choose_runner(view, "auto"), ReferenceRunner(view)


def edited(prompt, answers=(), sites=("resid", "mlp", "head")):
    edits = tuple(TokenEdit(site, 1, None, lambda values: values * 0.5) for site in sites)
    return Item(prompt, answers, (PlacedEdits(edits, frozenset({1, len(prompt) - 2}), True),))


def copies(view, item, sites, positions):
    new = Copy(edited(SOURCE), positions)
    return [
        Pass(item, (Patch(site, layer, 1 if view.heads(site) else None, positions, new),))
        for site in sites
        for layer in view.layers_with(site)[-3::2]
    ]


def assert_same_scores(batched, reference, jobs):
    steps, metrics = [], list(METRICS.values())
    found = batched.score(jobs, metrics, steps.append)
    for ours, theirs in zip(found, reference.score(jobs, metrics, int), strict=True):
        assert_allclose(ours, theirs, atol=1e-4, rtol=0)
        assert theirs[:, 0].std() > 1e-3
    assert sum(steps) == sum(len(job.passes) for job in jobs)


def assert_same_sweep(model, pairs, site, **options):
    ours, theirs = (
        tomlens.patch(model, pairs, site, engine=e, **options) for e in ("auto", "reference")
    )
    assert (ours.engine, theirs.engine) == ("batched", "reference")
    for name in ("scores", "clean", "corrupt"):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-4, rtol=0)
    assert abs(ours.raw).max() > 1e-3


@pytest.mark.parametrize("name", NAMES)
def test_each_family_gets_the_shortcuts_that_are_right_for_it(family, name):
    shortcuts, view = runners(family(name))[0].shortcuts, ModelView(family(name))
    assert shortcuts.picks_positions
    assert shortcuts.picks_tokens == (name != "cohere")  # which scales its logits
    assert (shortcuts.cache_length > 0) == view.is_bridge
    assert shortcuts.last_join == (2 if name == "gemma4" else view.n_layers - 1)


@pytest.mark.parametrize("name", NAMES)
def test_every_site_under_edits_and_with_long_answers(family, name):
    batched, reference = runners(family(name))
    view, lacking = batched.view, LACKING.get(name, set())
    sites = [site for site in HOOKS if site not in lacking | {"pattern"}]
    short, long = edited(PROMPT, ((5,), (6,))), edited(PROMPT, ((5, 7, 9), (6, 8)))
    other = Item(SOURCE, short.answers)
    jobs = [
        Job(other, [Pass(other), Pass(short), *copies(view, short, sites, (11,))]),
        Job(long, [Pass(long), *copies(view, long, ["resid", "head"], (1, 5, 6))]),
    ]
    if "pattern" not in lacking:
        item, layer = edited(PROMPT, long.answers, ["pattern"]), view.n_layers - 1
        knockouts = [
            Pass(short, (Patch(SCORES, n, None, (9, 11), Hide((8,))),)) for n in (1, layer)
        ]
        jobs.append(Job(short, [*knockouts, *copies(view, item, ["pattern"], (11,))]))
    assert_same_scores(batched, reference, jobs)


@pytest.mark.parametrize("name", NAMES)
def test_generation_with_edits_and_texts_that_end_early(family, name):
    both = runners(family(name))
    items = [edited(PROMPT), Item(SOURCE), edited(SOURCE), edited(PROMPT[:5], (), ["head"])]
    items += [] if "pattern" in LACKING.get(name, ()) else [edited(PROMPT[:4], (), ["pattern"])]

    def generate(runner, stops=()):
        made, ended = Continuations([item.prompt for item in items], 4, stops, 0.3), []
        runner.generate(items, made, int, ended.extend)
        assert sorted(ended) == list(range(len(items)))
        return made.tokens

    stops = generate(both[0])[0][1:2]
    found, expected = (generate(runner, stops) for runner in both)
    assert found == expected
    assert len(found[0]) < max(map(len, found))


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_values_are_recorded_and_read_as_by_the_reference(family, name):
    both, item = runners(family(name)), edited(PROMPT)
    passes = copies(both[0].view, item, ["resid", "mlp"], (9, 11))
    last = both[0].view.n_layers - 1
    for keys in ([("resid", 0), ("head", 1), ("mlp", last)], [("pattern", last)]):
        torch.testing.assert_close(
            *(r.record(passes, keys, (8, 11)) for r in both), atol=1e-4, rtol=0
        )
    read, items = [{}, {}], [item, Item(PROMPT[:4]), Item(SOURCE)]
    for runner, into in zip(both, read, strict=True):
        runner.read(items, "head", [1, last], into.__setitem__, [(0, 3), (2,), (11,)])
    torch.testing.assert_close(*read, atol=1e-4, rtol=0)


def test_a_sweep_with_a_users_edits_and_with_no_shortcuts(family, monkeypatch):
    model, edits = family("llama"), tomlens.scale((1, 1), 0.2, site="k")
    assert_same_sweep(model, UNEQUAL, "resid", at="spans", edits=edits)
    monkeypatch.setattr(runner_choice, "find_shortcuts", lambda *_: Shortcuts())
    assert_same_sweep(model, UNEQUAL[1:], "mlp", at="last", ablation="mean", edits=edits)


def test_a_copy_from_the_same_beginning_has_exactly_no_effect(shared):
    sweep = tomlens.patch(shared("llama"), EQUAL[:1], "resid", at="each")
    assert abs(sweep.raw[:, :4]).max() == 0 < abs(sweep.raw[:, -1]).max()


@pytest.mark.parametrize("at", ["last", "all"])
def test_the_work_that_is_saved_is_also_forecast(shared, monkeypatch, at):
    monkeypatch.setattr(BatchedRunner, "check_writable", lambda *_: None)  # once in a call
    model, pairs = shared("llama"), transfers(2)
    cost = tomlens.patch_cost(model, pairs, "head", at=at)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        tomlens.patch(model, pairs, "head", at=at)
    assert cost.engine == "batched"
    assert cost.flops == pytest.approx(counter.get_total_flops(), rel=0.25)
    plain = tomlens.patch_cost(model, pairs, "head", at=at, engine="reference")
    assert cost.flops < plain.flops * (0.25 if at == "last" else 0.7)


def test_a_batch_that_runs_out_of_memory_is_halved(family, monkeypatch):
    model, run = family("llama"), rows.Rows.run
    runners(model)

    def limited(self, *arguments, most=2):
        if len(self.passes) > most:
            raise torch.OutOfMemoryError("out of memory")
        return run(self, *arguments)

    monkeypatch.setattr(rows.Rows, "run", limited)
    with pytest.warns(TomlensWarning, match="batch was halved"):
        assert_same_sweep(model, EQUAL[:1], "head", at="last")
    monkeypatch.setattr(rows.Rows, "run", lambda *given: limited(*given, most=0))
    with pytest.raises(torch.OutOfMemoryError):
        tomlens.patch(model, EQUAL[:1], "head", at="last")
    assert not any("forward" in vars(module) for module in (*model.blocks, model.unembed))


def test_half_precision_keeps_the_shortcuts(shared):
    half, full = (shared("llama", "bridge", dtype) for dtype in ("bfloat16", "float32"))
    assert runners(half)[0].shortcuts == runners(full)[0].shortcuts


def test_a_wrong_shortcut_is_found_and_left_out(build, monkeypatch):
    join = rows._join
    monkeypatch.setattr(rows, "_join", lambda n, f, x, *a, **k: join(n, f, x + 1, *a, **k))
    cache_for = BatchedRunner._cache_for
    monkeypatch.setattr(BatchedRunner, "_cache_for", lambda *given: cache_for(*given) and None)
    assert find_shortcuts(ModelView(build("llama")), nullcontext()) == Shortcuts(True, True, 0, 0)


def test_a_model_that_mixes_its_rows_gets_the_reference(build):
    model = build("llama")
    with rows.wrapped(model.blocks[1].mlp, lambda forward, x: forward(x.mean(0).expand_as(x))):
        assert tomlens.evaluate(model, EQUAL).engine == "reference"


def test_a_users_hook_is_told_from_the_librarys_and_sees_whole_texts(build):
    model, shapes = build("opt"), set()
    assert tomlens.evaluate(model, EQUAL[:1]).engine == "batched"
    model.add_perma_hook("blocks.0.hook_resid_pre", lambda value, hook: shapes.add(value.shape[:2]))
    assert tomlens.patch(model, EQUAL[:1], "head", layers=1).engine == "reference"
    assert shapes == {model.to_tokens(EQUAL[0].clean).shape}


@pytest.mark.skipif(tiny.HAS_HOOKED, reason="TransformerLens 3 does not run offloaded layers")
def test_offloaded_layers(tmp_path):
    folder = str(tiny.save_model("llama", tmp_path))
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    places |= {f"model.layers.{n}": "disk" if n else "cpu" for n in range(3)}
    original = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map=places, offload_folder=tmp_path / "offload", attn_implementation="eager"
    )
    model = TransformerBridge.boot_transformers(folder, hf_model=original)
    assert torch.device("meta") in ModelView(model).devices
    assert runners(model)[0].shortcuts.last_join == 2
    assert_same_sweep(model, EQUAL[:1], "head", at="last")
