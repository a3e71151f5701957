.DEFAULT_GOAL := help
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STUB_TOOLS := .cache/stub-tools
STUBS_OUT ?= .

help: ## List these commands
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-10s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed.
$(VENV)/has-%: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[data,$*]'
	@touch $@

# Stubs from this release import under protobuf 5.29, 6 and 7. Newer releases' do not.
$(STUB_TOOLS)/ready:
	$(PYTHON) -m venv $(STUB_TOOLS)
	$(STUB_TOOLS)/bin/python -m pip install --quiet grpcio-tools==1.71.2 mypy-protobuf==3.6.0
	@touch $@

stubs: $(STUB_TOOLS)/ready ## Generate executor/v1 from the proto
	PATH="$(abspath $(STUB_TOOLS))/bin:$$PATH" python -m grpc_tools.protoc -Iproto \
		--python_out=$(STUBS_OUT) --grpc_python_out=$(STUBS_OUT) \
		--mypy_out=quiet:$(STUBS_OUT) --mypy_grpc_out=quiet:$(STUBS_OUT) \
		proto/executor/v1/executor.proto

lock: ## Pin every dependency in requirements.lock (needs uv)
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate \
		--no-header --output-file requirements.lock pyproject.toml
