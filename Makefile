PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint kafka up pins

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Offbeat needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[demo,dev,registry]'
	$(BIN)/python -m offbeat.warm_up
	touch $@

demo: $(INSTALLED)
	$(BIN)/offbeat demo weather $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

kafka:
	$(PYTHON) deploy/local_kafka.py $(ARGS)

up: .env
	docker compose up --detach --build
	@echo "The page is at http://$$(docker compose port offbeat 8750), with its token in .env. Grafana is at http://127.0.0.1:3000."

.env:
	umask 077 && $(PYTHON) -c 'import secrets; print("OFFBEAT_HTTP__TOKEN=" + secrets.token_urlsafe())' > $@

# Records the versions now in .venv. CUDA's packages follow torch's pin.
pins:
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable | grep -vE '^(nvidia|cuda|triton|pip=)' > constraints.txt
