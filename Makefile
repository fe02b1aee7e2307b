PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test lint test-model test-slow

# Without the hub, `eval` says so and exits with 2, and the rest of the demo goes on.
demo: .venv/installed
	@$(BIN)/uncann eval $(MODEL) || [ $$? -eq 2 ]
	@echo
	@$(BIN)/uncann bench --only "add_rms_norm_mx_quant e4m3 4096x7168" --rounds 15

test: lint
	$(BIN)/pytest -n 2

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-model: .venv/installed
	$(BIN)/pytest -m hub

test-slow: .venv/installed
	$(BIN)/pytest -m slow

# torch goes first, so that nothing that depends on it chooses another version. If it brings no Triton of its own, the
# tests get the oldest that is supported.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip show --quiet triton 2>/dev/null || $(BIN)/pip install --quiet triton==3.6.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
