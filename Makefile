PYTHON ?= python3
# DVC looks `python` up on PATH when it runs a stage.
IN_VENV = PATH="$(CURDIR)/.venv/bin:$$PATH"
# Installed with --no-deps: it pins old versions of torch and diffusers, but the part that is used here runs on ours.
COLOSSALAI = colossalai==0.5.0 galore-torch==1.0 'bitsandbytes>=0.50,<0.51'

.PHONY: run lint setup soak browser constraints
.PHONY: test test-quick test-slow test-slow-ci test-simulated test-simulated-ci test-simulated-all test-gpu test-all
.PHONY: test-versions test-oldest test-newest

run: setup
	$(IN_VENV) dvc repro
	$(IN_VENV) dvc metrics show outputs/metrics.json
	@echo
	@echo "Videos: outputs/eval/samples/"
	@echo "Report: outputs/report.html"

# docs/testing.md describes the tiers.
TWO_AT_ONCE = -n 2 --no-loadscope-reorder
CPU_TESTS = --dist loadfile --ignore tests/gpu
ON_CPU = CUDA_VISIBLE_DEVICES= $(IN_VENV) pytest $(TWO_AT_ONCE) $(CPU_TESTS)
ON_SIMULATED_GPUS = SIMULATED_GPUS=2 PYTHONPATH="$(CURDIR)/.venv/triton" $(IN_VENV) pytest $(TWO_AT_ONCE) --dist worksteal

test-quick: setup
	$(ON_CPU) -m "quick and not slow"

test: lint
	$(ON_CPU) -m "not slow"

test-slow: setup browser
	$(ON_CPU) -m slow

test-slow-ci: setup browser
	$(ON_CPU) -m "slow and not exhaustive"

test-simulated: setup .venv/triton
	$(ON_SIMULATED_GPUS) tests/gpu -m "not slow"

test-simulated-ci: setup .venv/triton
	$(ON_SIMULATED_GPUS) tests/gpu -m "not exhaustive"

test-simulated-all: setup .venv/triton
	$(ON_SIMULATED_GPUS) tests/gpu -raP

test-gpu: setup
	$(IN_VENV) python -c "import torch; torch.cuda.is_available() or exit('No GPU. Run reelmill doctor, or make test-simulated.')"
	$(IN_VENV) pytest tests/gpu -m "not simulated"

test-all: test test-slow test-simulated-all

# Both ends of the ranges in pyproject.toml.
test-versions: test-oldest test-newest
test-oldest: VERSION = 3.11
test-oldest: RESOLUTION = lowest-direct
test-newest: VERSION = 3.13
test-newest: RESOLUTION = highest
test-oldest test-newest:
	uv venv --quiet --clear --python $(VERSION) .venv/$@
	uv pip install --quiet --python .venv/$@ --resolution $(RESOLUTION) --editable '.[tensorboard,wandb]'
	uv pip install --quiet --python .venv/$@ --editable '.[dev,ray,s3]' pip
	uv pip install --quiet --python .venv/$@ --no-deps $(COLOSSALAI)
	PATH="$(CURDIR)/.venv/$@/bin:$$PATH" CUDA_VISIBLE_DEVICES= pytest $(TWO_AT_ONCE) $(CPU_TESTS) -m "not slow"

soak: setup
	$(IN_VENV) python -m tests.soak

lint: setup
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) mypy
	$(IN_VENV) lint-imports

setup: .venv/.installed

# The report and the review page are tested in Chromium.
browser:
	@{ command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null || { \
		echo "Installing Chromium"; sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
		$$sudo apt-get update -qq && $$sudo apt-get install -qq --no-install-recommends chromium >/dev/null; }

.venv/.installed: pyproject.toml constraints.txt Makefile
# Made again by another Python, it would keep the first one's binary and get the second one's standard library.
	.venv/bin/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile -c constraints.txt --editable '.[dev,ray,s3,tensorboard,wandb]'
ifeq ($(shell uname),Linux)
	.venv/bin/python -m pip install --quiet --no-compile -c constraints.txt --no-deps $(COLOSSALAI)
endif
# On every core, where pip would take one. Some packages ship files that are not meant to compile.
	@.venv/bin/python -W ignore -m compileall -qq -j 0 -x /tests/ .venv/lib || true
	touch $@

# For Inductor to plan as for a GPU. It is kept apart, so that the other tests have none, as a user with a CPU has none.
.venv/triton: | .venv/.installed
	.venv/bin/python -m pip install --quiet --no-deps --target $@ triton==3.7.1

# After an upgrade in .venv that passes the tests.
constraints:
	.venv/bin/python -m pip freeze --exclude-editable | sed 's/+.*//' | grep -vE '^(nvidia|cuda|triton)' > constraints.txt
