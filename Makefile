PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/pip install --disable-pip-version-check --constraint constraints.txt

# These count only on make's command line, and reach the program as they were typed.
# Exported, they would be expanded: DATA='cost$5' would lose its end.
unexport MODE DATA ARGS DEVICE NANOGPT
typed = $(if $(filter command line,$(origin $1)),$(value $1))
quoted = '$(subst ','\'',$(call typed,$1))'
flag = $(if $(call typed,$2),--$1=$(call quoted,$2))

.PHONY: demo verdict ledger test test-all gpu-check rehearse can-rehearse lint

demo: .venv/has-base
	$(BIN)/python scripts/demo.py $(call typed,ARGS)

# make verdict MODE=gate [DATA=my_text/] [ARGS="--hours=8"]
# make verdict ARGS=--against=HEAD
verdict: .venv/has-base
	$(BIN)/python -m xsagpt verdict $(call quoted,MODE) $(call flag,dataset,DATA) $(call typed,ARGS)

ledger: .venv/has-base
	$(BIN)/python -m xsagpt ledger $(call typed,ARGS)

test: .venv/has-dev
	$(BIN)/python -m pytest -q -n 2 -m "not slow"

test-all: test
	$(BIN)/python -m pytest -q -n 2 -m slow

gpu-check: .venv/has-dev
	$(BIN)/python scripts/gpu_check.py $(call flag,device,DEVICE) \
		$(call flag,dataset,DATA) $(call flag,nanogpt,NANOGPT)

# make rehearse [ARGS="config/xsa_2p7b.py --attn_mode=mine"] [CUDA_VENV=an/environment/]
# That environment must have torch's CUDA build and our dependencies. Nothing is installed in it.
rehearse: can-rehearse $(if $(CUDA_VENV),,.venv-cuda/has-base)
	"$(or $(CUDA_VENV),.venv-cuda)/bin/python" -m tests.rehearsal $(call typed,ARGS)

can-rehearse:
	@$(PYTHON) tests/rehearsal/needs.py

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

# The newest torch, which on Linux is a CUDA build, and the tested versions of the rest.
.venv-cuda/has-base: pyproject.toml constraints.txt | can-rehearse
	$(PYTHON) -m venv .venv-cuda
	grep -v '^torch==' constraints.txt > .venv-cuda/constraints.txt
	.venv-cuda/bin/pip install --disable-pip-version-check \
		--constraint .venv-cuda/constraints.txt --upgrade torch --editable .
	@touch $@
