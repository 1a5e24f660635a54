PYTHON ?= python3
OUT ?= demo-output
N ?= 8
ifndef MODEL
MODEL := HuggingFaceTB/SmolLM2-1.7B-Instruct
FALLBACK := --fallback HuggingFaceTB/SmolLM2-360M-Instruct
endif

# .venv has TransformerLens 4. .venv-tl3 has 3.9, the last with HookedTransformer, and the lowest
# allowed version of every other dependency.
TL4 := .venv/bin
TL3 := .venv-tl3/bin
INSTALL := -m pip install --quiet --no-compile -c constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(TL4)/pytest -q -p no:cacheprovider
PYTEST_TL3 := OMP_NUM_THREADS=1 $(TL3)/pytest -q -p no:cacheprovider -m "not pretrained and not slow"
PRODUCT := tests/app tests/costom tests/plots tests/test_docs.py tests/test_install.py
# Whole studies, for which CI's 20 minutes have no room. The notebooks and the docs still run each.
STUDIES := tests/localizers/test_study.py tests/lookbacks/test_lookbacks.py tests/steering/test_study.py \
	tests/causal/test_subspaces.py tests/costom/test_controls.py tests/costom/test_align.py \
	tests/app/test_belief_commands.py tests/app/test_own_stories.py
QUICK := -m "not pretrained and not slow" $(STUDIES:%=--ignore=%)

.PHONY: demo test checks static test-core test-product test-tl3 test-pretrained test-slow lint hooks docs notebooks speed calibration benchmark

demo: .venv/installed
	$(TL4)/tomlens report --model "$(MODEL)" $(FALLBACK) --stories false_belief \
		--wording kitchen --order plain --n $(N) --out "$(OUT)"

# The parts run side by side, on one thread each.
test:
	@$(MAKE) --no-print-directory --jobs 5 --output-sync=target checks

checks: test-tl3 test-core test-product test-pretrained static

static: lint docs

lint: .venv/installed
	$(TL4)/ruff check .
	$(TL4)/ruff format --check .
	$(TL4)/mypy
	$(TL4)/lint-imports

test-core: .venv/installed
	$(PYTEST) $(QUICK) $(PRODUCT:%=--ignore=%)

test-product: .venv/installed
	$(PYTEST) $(QUICK) $(PRODUCT)

test-pretrained: .venv/installed
	$(PYTEST) -m "pretrained and not slow"

# On the oldest versions: the engine with HookedTransformer, then what leans on each other library.
test-tl3: .venv-tl3/installed
	$(PYTEST_TL3) -k hooked tests/engine
	$(PYTEST_TL3) tests/engine/test_chat.py tests/engine/test_loading.py tests/app/test_output.py \
		tests/app/test_explorer.py tests/stories/test_files.py tests/stories/test_guesses.py \
		tests/results/test_storage.py tests/plots/test_figures.py \
		tests/localizers/test_masks.py::test_a_mask_from_another_model_is_refused \
		tests/costom/test_align.py::test_early_stopping_keeps_the_best_weights

test-slow: .venv/installed .venv-tl3/installed
	$(TL4)/pytest -q -m slow
	$(TL4)/pytest -q -m "not slow" $(STUDIES)
	$(TL3)/pytest -q -p no:cacheprovider \
		tests/engine tests/patching tests/evaluation tests/planted tests/steering tests/attribution \
		tests/causal tests/probes/test_probe.py tests/localizers/test_masks.py

hooks: .venv/installed
	$(TL4)/pre-commit install

docs: .venv/installed
	$(TL4)/mkdocs build

notebooks: .venv/installed
	$(TL4)/python notebooks/refresh.py

# Rewrites the table of patching speed in docs/performance.md.
speed: .venv/installed
	$(TL4)/python $(INSTALL) -e ".[peers]"
	$(TL4)/python benchmarks/speed.py --write

# Rewrites the table in docs/calibration.md.
calibration: .venv/installed
	$(TL4)/python -m benchmarks.calibration --write

benchmark: speed
	$(TL4)/python benchmarks/scaling.py --models gpt2
	$(TL4)/python benchmarks/scaling.py --models gpt2 --long --pairs 1
	$(TL4)/python benchmarks/exactness.py
	$(TL4)/python benchmarks/probing.py $(DATA:%=%/bigtom)
	$(TL4)/python benchmarks/generation.py
	$(TL4)/python benchmarks/interchange.py
	$(TL4)/python benchmarks/questions.py $(DATA:%=%/tombench)
	$(TL4)/python benchmarks/reading.py
	$(TL4)/python benchmarks/growth.py
	$(TL4)/python benchmarks/localizing.py
	$(TL4)/python benchmarks/tracing.py
	$(TL4)/python benchmarks/slider.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(TL4)/python $(INSTALL) -e ".[dev]" transformer-lens==4.5.0
	touch $@

.venv-tl3/installed: pyproject.toml constraints-lowest.txt
	$(PYTHON) -m venv --clear .venv-tl3
	$(TL3)/python -m pip install --quiet --no-compile -c constraints-lowest.txt -e ".[hooked,test]"
	touch $@
