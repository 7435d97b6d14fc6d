PYTHON ?= python3
BIN := .venv/bin
# Pinned for development only, so that measured figures can be repeated.
TORCH := torch==2.13.0
PYTEST := $(BIN)/pytest -q -n 2 --dist loadfile
QUIRKS := dirty late_copies tf32 atomics cudnn_attention
# What CI runs on the stand-in accelerator: kernels, spilling, watch, guard and callbacks as
# CUDA, and the audit's cases as MPS.
AS_CUDA := tests/accelerator tests/tape/memory tests/capturing/test_replay.py \
	$(addprefix tests/auditing/test_,builtin_kernels.py memory.py) \
	$(addprefix tests/watching/test_,account.py after_the_fact.py guard.py kernels.py tripwires.py guarded_frameworks.py)
AS_MPS := $(addprefix tests/auditing/test_,cases.py faults.py honest.py zero_loss.py assert_op.py)

.PHONY: demo test test-slow test-standin test-gpu test-versions lint

demo: .venv/.core
	$(BIN)/gradaudit demo

# Many tests start a process, which would compile the source anew where Python may not cache it.
test: .venv/.dev
	$(BIN)/python -m compileall -q src
	$(PYTEST)
	$(PYTEST) --standin cuda --quirks late_copies,tf32 $(AS_CUDA)
	$(PYTEST) --standin mps $(AS_MPS)

test-standin: .venv/.dev
	$(BIN)/python -m compileall -q src
	for quirk in $(QUIRKS); do $(PYTEST) --standin cuda --quirks $$quirk || exit; done
	$(PYTEST) --standin mps tests/auditing

test-slow: .venv/.dev
	$(BIN)/pip install -q $(TORCH) -e ".[known]"
	$(BIN)/pip install -q --no-deps ultralytics==8.4.190
	$(BIN)/pip install -q $(TORCH) stable-baselines3 wheel einops hjson msgpack py-cpuinfo pydantic psutil
	$(BIN)/pip install -q $(TORCH) model-signing pyopenssl keras botorch pandas scikit-learn fastcore fastprogress fastdownload fasttransform plum-dispatch cloudpickle
	$(BIN)/pip install -q --no-deps fastai==2.8.12
	DS_ACCELERATOR=cpu $(BIN)/pip install -q --no-deps --no-build-isolation deepspeed==0.20.3
	$(BIN)/pytest -q -m slow

# A worker whose CUDA context is spoiled by a kernel's assertion ends, and is replaced.
test-gpu: .venv/.dev
	$(BIN)/pytest -q -n auto --dist worksteal --device cuda
	$(BIN)/python -m benchmarks.speed cuda
	$(BIN)/python -m benchmarks.waits cuda
	$(BIN)/python -m benchmarks.one_card
	$(BIN)/python -m benchmarks.watch_overhead small cuda

# The whole suite twice more: on the oldest of everything that we allow, and on the newest torch.
test-versions: .venv-oldest/.dev .venv-newest/.dev
	.venv-oldest/bin/pytest -q -n 2 --dist loadfile
	.venv-newest/bin/pytest -q -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install -q $(TORCH) -e ".[dev]"
	touch $@

# TRL needs pyarrow, whose later releases refuse NumPy 1.
.venv-oldest/.dev: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) .ci/lower_bounds.py > .venv-oldest/lower-bounds.txt
	.venv-oldest/bin/pip install -q -r .venv-oldest/lower-bounds.txt "pyarrow<24" -e ".[dev]"
	touch $@

.venv-newest/.dev: pyproject.toml
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install -q "torch==2.14.*" -e ".[dev]"
	touch $@
