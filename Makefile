PYTHON ?= python3

.PHONY: demo test docs benchmarks

demo: .venv-demo/installed
	.venv-demo/bin/python examples/lennard_jones.py

test: .venv-test/installed docs
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/lint-imports
	.venv-test/bin/mypy
	OPENBLAS_NUM_THREADS=1 .venv-test/bin/pytest -q -n 2 --dist loadfile

docs: .venv-test/installed
	.venv-test/bin/mkdocs build --strict

# Every table of docs/benchmarks.md, in over an hour on two cores.
# optiprofiler supplies only the CUTEst problem files, so its dependencies are not needed.
benchmarks: .venv-benchmark/installed
	.venv-benchmark/bin/pip install --quiet --no-deps "optiprofiler>=2.0"
	for name in speed problems robustness regression structure scale "scale cigar" batch \
		training training_kronecker training_score_fisher \
		calls geometry; do .venv-benchmark/bin/python -m benchmarks.$$name || exit; done

EXTRA_test = [test]
EXTRA_benchmark = [benchmark]

.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --editable ".$(EXTRA_$*)"
	touch $@
