# Both targets set up what they need on first use; docs/development.md says how.

PYTEST_ARGS ?=
RUN = integration/run.sh

.PHONY: demo test checks

demo:
	@$(RUN) demo python -m integration.demo

test:
	@$(RUN) test $(MAKE) --no-print-directory checks

# What `make test` runs, for an environment of your own.
checks:
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror csrc/*.* csrc/*/* tests/simt/*
	python -m mypy
	python -m pytest -q -n 2 --dist worksteal $(PYTEST_ARGS)
