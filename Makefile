# The targets set up what they need on first use; docs/development.md says how.

PYTEST_ARGS ?=
ALL ?=
RUN = integration/run.sh
QUICK = -m "not slow and not serve and not build"
PYTEST = python -m pytest -q

# What `make check-vllm` runs after the interface: stock vLLM, and the plugin on two ranks.
SERVING = tests/engines/vllm/serving/test_serving.py::test_serving_agrees_with_transformers[dp2-ep]
# What `make check-python` runs: the parts that start processes, parse by annotations or use torch.
PORTABLE = tests/engines/test_seam.py tests/tuning tests/metrics/test_exporter.py \
	tests/runtime/test_options.py tests/runtime/test_planning.py tests/runtime/test_profile_files.py \
	tests/cli/test_profiles_cli.py tests/cli/test_cli.py::test_the_installed_script_with_no_option \
	tests/health/test_policy.py tests/experts/test_experts.py::test_expert_map \
	tests/tools/test_doctor.py::test_without_torch_the_rest_is_still_checked
ENGINE_FREE = --ignore-glob "tests/engines/*/*" --ignore tests/project -m "not vllm and not slow"

.PHONY: demo test checks lint check-vllm check-vllm-interface check-python

demo:
	@$(RUN) demo python -m integration.demo

test:
	@$(RUN) test $(MAKE) --no-print-directory checks

# What `make test` runs, for an environment of your own.
checks: lint
	$(PYTEST) -n 2 --dist worksteal $(if $(filter 1,$(ALL)),,$(QUICK)) $(PYTEST_ARGS)
	@$(if $(filter 1,$(ALL)),:,echo 'Those were the quick tests. `make test ALL=1` also runs the slow ones.')

lint:
	ruff check .
	ruff format --check .
	clang-format --dry-run --Werror csrc/*.* csrc/*/* tests/simt/*
	python -m mypy
	@# Without site, whose editable install would make the whole checkout part of the package.
	PYTHONPATH=$$(python -c 'import sys; print(*sys.path, sep=":")') \
		python -S "$$(command -v lint-imports)" --no-logo

# make check-vllm VERSION=0.37.0
RELEASE = EP_PLUGIN_VLLM=$(or $(VERSION),$(error Name a release of vLLM, as in `make $@ VERSION=0.36.0`))

check-vllm-interface:
	@$(RELEASE) $(RUN) interface $(PYTEST) tests/engines/vllm/test_versions.py $(PYTEST_ARGS)

check-vllm: check-vllm-interface
	@$(RELEASE) $(RUN) test $(PYTEST) "$(SERVING)" $(PYTEST_ARGS)

# make check-python PYTHON=python3.13
# Triton 3.9's interpreter rejects a mask that is made with a scalar.
check-python:
ifeq ($(ALL),1)
	@$(RUN) bare python -m pip install -qq matplotlib pyyaml transformers "triton<3.9"
	@$(RUN) bare $(PYTEST) $(ENGINE_FREE) $(PYTEST_ARGS)
else
	@$(RUN) bare $(PYTEST) -m "not vllm and not gpu" -k "not wave" $(PORTABLE) $(PYTEST_ARGS)
endif
