# Both targets set up what they need on first use; docs/development.md says how.

PYTEST_ARGS ?=
ALL ?=
RUN = integration/run.sh
QUICK = -m "not slow and not serve and not build"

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
	@# Without site, whose editable install would make the whole checkout part of the package.
	PYTHONPATH=$$(python -c 'import sys; print(*sys.path, sep=":")') \
		python -S "$$(command -v lint-imports)" --no-logo
	python -m pytest -q -n 2 --dist worksteal $(if $(filter 1,$(ALL)),,$(QUICK)) $(PYTEST_ARGS)
	@$(if $(filter 1,$(ALL)),:,echo 'Those were the quick tests. `make test ALL=1` also runs the slow ones.')
