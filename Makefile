PYTHON ?= python3
# DVC looks `python` up on PATH when it runs a stage.
IN_VENV = PATH="$(CURDIR)/.venv/bin:$$PATH"

.PHONY: run test lint setup soak

run: setup
	$(IN_VENV) dvc repro
	$(IN_VENV) dvc metrics show
	@echo
	@echo "Samples: outputs/eval/samples/"
	@echo "Report:  outputs/report.html"

test: lint
	$(IN_VENV) pytest -n 2 --dist loadfile

soak: setup
	$(IN_VENV) python -m tests.soak

lint: setup
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) mypy
	$(IN_VENV) lint-imports

setup: .venv/.installed

.venv/.installed: pyproject.toml Makefile
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet torch==2.13.0 --editable '.[dev]'
# ColossalAI pins old versions of torch and diffusers, but the part that is used here runs on ours.
	.venv/bin/python -m pip install --quiet --no-deps colossalai==0.5.0 galore-torch==1.0 'bitsandbytes>=0.50,<0.51'
	touch $@
