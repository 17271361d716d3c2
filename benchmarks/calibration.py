"""Quality and speed of calibration, beside scikit-learn and FBGEMM.

Run with ``python -m benchmarks.calibration``. The exit status is 1 if a target is missed.
"""

import argparse
import sys

from benchmarks import calibration_quality, calibration_speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["quality", "speed"])
    parser.add_argument("--seeds", type=int, default=10, help="data sets for each quality figure")
    parser.add_argument("--rounds", type=int, default=15, help="timings for each speed figure")
    parser.add_argument("--max-size", type=int, default=sys.maxsize, help="skip larger data sets")
    options = parser.parse_args()

    met = True
    if options.only != "speed":
        met &= calibration_quality.report(options.seeds, options.max_size)
        print()
    if options.only != "quality":
        met &= calibration_speed.report(options.rounds, options.max_size)
    if not met:
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
