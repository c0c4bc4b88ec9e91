PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
EXTRAS := network,ray,flower,table,report,privacy,tensorboard,mlflow,dev

.PHONY: demo test lint gpu docs benchmark

demo: .venv/.core
	$(BIN)/fedctl run examples/digits/job.json

test: .venv/.everything
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/.everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: .venv/.everything
	$(BIN)/pytest -q -m gpu
	$(BIN)/python benchmarks/gpu.py

docs: .venv/.everything
	$(BIN)/python docs/generate_components.py
	$(BIN)/python docs/generate_hooks.py

benchmark: .venv/.everything
	benchmarks/setup.sh
	$(BIN)/python benchmarks/compare.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.everything: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[$(EXTRAS)]'
	touch $@ .venv/.core
