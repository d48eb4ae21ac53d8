"""What ``distcore verify`` costs on two ranks, beside six steps of the same script under ``distcore run``.

python benchmarks/verify.py [BACKEND]
"""

import sys
import tempfile
from pathlib import Path

from measure import DISTCORE, medians, print_table, timed

EXAMPLE = Path(__file__).parents[1] / "examples/one_loop"
ROUNDS = 3


def seconds(command, backend):
    flags = ["-n", "2", "--backend", backend, "-c", str(EXAMPLE / "train.yaml")]
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["--checkpoint", folder, *(["--stop-at", "6"] if command == "run" else [])]
        return timed([DISTCORE, command, *flags, str(EXAMPLE / "train.py"), *arguments])[:1]


def main(backend="torch"):
    cases = {"run": lambda: seconds("run", backend), "verify": lambda: seconds("verify", backend)}
    results = medians(cases, ROUNDS)
    (run,) = results["run"]
    (verify,) = results["verify"]
    row = [backend, f"{run:.1f}", f"{verify:.1f}", f"{verify / run:.1f}"]
    print_table(["Backend", "run, s", "verify, s", "Ratio (target: 4)"], [row])


if __name__ == "__main__":
    main(*sys.argv[1:])
