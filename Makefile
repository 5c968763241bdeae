PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo verdict test test-all gpu-check lint

demo: .venv/has-base
	$(BIN)/python sweep.py config/study/demo_modern.py
	$(BIN)/python sample.py out/demo_modern/attn_mode=xsa,seed=1 --start="def " --max_new_tokens=300 --temperature=0.6
	$(BIN)/python eval/report.py out/demo_modern

# make verdict MODE=gate [DATA=my_text/] [ARGS="--recipe=paper --ladder"]
verdict: .venv/has-base
	$(BIN)/python -m xsagpt verdict "$$MODE" $(if $(DATA),--dataset="$$DATA") $(ARGS)

test: .venv/has-dev
	$(BIN)/python -m pytest -q -n 2 -m "not slow"

test-all: test
	$(BIN)/python -m pytest -q -n 2 -m slow

gpu-check: .venv/has-dev
	$(BIN)/python scripts/gpu_check.py $(if $(DEVICE),--device="$$DEVICE") \
		$(if $(DATA),--dataset="$$DATA") $(if $(NANOGPT),--nanogpt="$$NANOGPT")

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("xsagpt needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/has-base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

.venv/has-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/has-base
