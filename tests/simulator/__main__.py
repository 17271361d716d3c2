"""``python -m tests.simulator {cpu,grid} [pytest arguments]`` runs the operator tests."""

import argparse
import sys

from tests.simulator import build, run_python

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kernels", choices=["cpu", "grid"])
options, rest = parser.parse_known_args()
# A sanitizer's report must not be captured, since the process ends with it.
pytest = ["-m", "pytest", "-m", "operator and not slow", "--capture=sys", *rest]
sys.exit(run_python(pytest, build(), on_grid=options.kernels == "grid").returncode)
