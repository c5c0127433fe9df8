PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test quick lint bench drill docs

demo: $(VENV)/.installed
	rm -rf runs/demo
	$(BIN)/modelzoo run fc_mnist CSX --compile_only --model_dir runs/demo
	$(BIN)/modelzoo run fc_mnist CSX --model_dir runs/demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile --durations 5

# About two minutes on two cores: no TensorFlow, hub or ranks, and none of the tests whose names have a word in SLOW.
QUICK := tests/release tests/test_crossed.py tests/test_imports.py tests/common tests/models/test_unet.py \
	tests/data_preprocessing/test_tasks.py $(addprefix tests/device/test_,compile.py kernels.py numerics.py) \
	tests/cli/test_commands.py::test_bad_input_is_one_line_and_status_2
SLOW := estimator vendor real_text real_tagged shipped every_model all_rows_give signal ten_and_ten \
	logs_and_summaries workers_give gpt2_xl exit_status test_data_keys test_callbacks test_results written_back

quick: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(QUICK) -k "test_ $(addprefix and not ,$(SLOW))"

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.installed-bench
	$(BIN)/python benchmarks/suite.py $(ARGS)

drill: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q tests/drill.py

docs: $(VENV)/.installed
	$(BIN)/python docs/generate.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed

$(VENV)/.installed-bench: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[bench]"
	touch $@ $(VENV)/.installed
