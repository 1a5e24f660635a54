"""Find where a language model represents beliefs, and change them."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from tomlens import stories
from tomlens.errors import TomlensError, TomlensWarning
from tomlens.stories.case import Case, CausalModel
from tomlens.stories.dialogues.dialogue import Dialogue
from tomlens.stories.pair import Pair
from tomlens.stories.question import Question
from tomlens.stories.splitting import split
from tomlens.stories.statement import Statement

if TYPE_CHECKING:
    from tomlens import behaviour, costom, localizers, lookbacks, planted
    from tomlens.app.explorer.widget import explore
    from tomlens.app.reporting import report
    from tomlens.attribution.logits import attribute, logit_lens
    from tomlens.attribution.patterns import attention, show_attention
    from tomlens.causal.interchanges import interchange, knockout
    from tomlens.causal.subspaces import find_subspace
    from tomlens.causal.writes import Write
    from tomlens.engine.exporting import fwd_hooks
    from tomlens.engine.live import intervene
    from tomlens.engine.loading import load_model
    from tomlens.engine.prompt_format import Format
    from tomlens.engine.ranks import distributed
    from tomlens.evaluation.accuracy import evaluate
    from tomlens.patching.circuits import evaluate_circuit
    from tomlens.patching.costs import patch_cost
    from tomlens.patching.inspection import activations, show_alignment
    from tomlens.patching.paths import path_patch
    from tomlens.patching.sweeps import interrupted_sweep, patch
    from tomlens.patching.validation import validate
    from tomlens.plots.paper import save_figure
    from tomlens.probes.applying import apply_probes, show_probe
    from tomlens.probes.fitting import probe
    from tomlens.results.circuit import plot_circuit
    from tomlens.results.grid import plot_sweeps
    from tomlens.results.kinds import load_result
    from tomlens.results.result import compare
    from tomlens.results.sweep import Sweep
    from tomlens.robustness.study import evaluate_robustness
    from tomlens.steering.contrast import contrast_steering
    from tomlens.steering.generation import generate
    from tomlens.steering.interventions import (
        ablate,
        add_vector,
        project_out,
        scale,
        transform,
        transplant,
    )
    from tomlens.steering.study import evaluate_steering
    from tomlens.stories.benchmarks.catalogue import read_benchmark
    from tomlens.stories.dialogues.readers import read_dialogues
    from tomlens.stories.files.pairs import read_pairs
    from tomlens.stories.files.questions import read_questions
    from tomlens.stories.files.statements import read_statements
    from tomlens.stories.files.writers import write_pairs, write_questions, write_statements

# Imported on first use: torch and TransformerLens take seconds to load.
_LAZY = {
    "Format": "engine.prompt_format",
    "Sweep": "results.sweep",
    "Write": "causal.writes",
    "ablate": "steering.interventions",
    "activations": "patching.inspection",
    "add_vector": "steering.interventions",
    "apply_probes": "probes.applying",
    "attention": "attribution.patterns",
    "attribute": "attribution.logits",
    "compare": "results.result",
    "contrast_steering": "steering.contrast",
    "distributed": "engine.ranks",
    "evaluate": "evaluation.accuracy",
    "evaluate_circuit": "patching.circuits",
    "evaluate_robustness": "robustness.study",
    "evaluate_steering": "steering.study",
    "explore": "app.explorer.widget",
    "find_subspace": "causal.subspaces",
    "fwd_hooks": "engine.exporting",
    "generate": "steering.generation",
    "interchange": "causal.interchanges",
    "interrupted_sweep": "patching.sweeps",
    "intervene": "engine.live",
    "knockout": "causal.interchanges",
    "load_model": "engine.loading",
    "load_result": "results.kinds",
    "logit_lens": "attribution.logits",
    "patch": "patching.sweeps",
    "patch_cost": "patching.costs",
    "path_patch": "patching.paths",
    "plot_circuit": "results.circuit",
    "plot_sweeps": "results.grid",
    "probe": "probes.fitting",
    "project_out": "steering.interventions",
    "read_benchmark": "stories.benchmarks.catalogue",
    "read_dialogues": "stories.dialogues.readers",
    "read_pairs": "stories.files.pairs",
    "read_questions": "stories.files.questions",
    "read_statements": "stories.files.statements",
    "report": "app.reporting",
    "save_figure": "plots.paper",
    "scale": "steering.interventions",
    "show_alignment": "patching.inspection",
    "show_attention": "attribution.patterns",
    "show_probe": "probes.applying",
    "transform": "steering.interventions",
    "transplant": "steering.interventions",
    "validate": "patching.validation",
    "write_pairs": "stories.files.writers",
    "write_questions": "stories.files.writers",
    "write_statements": "stories.files.writers",
}
__version__ = version("tomlens")
__all__ = [
    "Case",
    "CausalModel",
    "Dialogue",
    "Format",
    "Pair",
    "Question",
    "Statement",
    "Sweep",
    "TomlensError",
    "TomlensWarning",
    "Write",
    "ablate",
    "activations",
    "add_vector",
    "apply_probes",
    "attention",
    "attribute",
    "behaviour",
    "compare",
    "contrast_steering",
    "costom",
    "distributed",
    "evaluate",
    "evaluate_circuit",
    "evaluate_robustness",
    "evaluate_steering",
    "explore",
    "find_subspace",
    "fwd_hooks",
    "generate",
    "interchange",
    "interrupted_sweep",
    "intervene",
    "knockout",
    "load_model",
    "load_result",
    "localizers",
    "logit_lens",
    "lookbacks",
    "patch",
    "patch_cost",
    "path_patch",
    "planted",
    "plot_circuit",
    "plot_sweeps",
    "probe",
    "project_out",
    "read_benchmark",
    "read_dialogues",
    "read_pairs",
    "read_questions",
    "read_statements",
    "report",
    "save_figure",
    "scale",
    "show_alignment",
    "show_attention",
    "show_probe",
    "split",
    "stories",
    "transform",
    "transplant",
    "validate",
    "write_pairs",
    "write_questions",
    "write_statements",
]


def __getattr__(name: str) -> Any:
    if name in ("behaviour", "costom", "localizers", "lookbacks", "planted"):
        return import_module(f"tomlens.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'tomlens' has no attribute {name!r}")
    return getattr(import_module(f"tomlens.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
