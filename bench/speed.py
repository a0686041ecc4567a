"""Offbeat's speed, as ratios from one run. docs/speed.md has the methods. All parts take about 45 minutes.

`networks` needs only offbeat_models, and uses a GPU too if there is one. Its windows are PhysioNet's where the data is
given, and otherwise random ones of about that shape. The other parts need the bench extra; `service` and `release`
also need Java, Maven and Linux's /proc, and `runtimes` a C++ compiler.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import task_files

PARTS = ("networks", "runtimes", "growth", "service", "release")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the result here")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=65, help="of latency at half load; over a snapshot interval")
    parser.add_argument("--rows", nargs="+", help="of the release part, such as http or recovery")
    task_files.add_arguments(parser)
    options, result = parser.parse_args(), {}
    os.environ |= dict.fromkeys(("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    if "networks" in options.only:
        from speeds import networks

        result |= networks.measure(task_files.make(options, "icu-24h") if options.data or options.physionet else None)
    if "runtimes" in options.only:
        from speeds import runtimes

        result |= runtimes.measure()
    if "growth" in options.only:
        from speeds import growth

        result |= growth.measure()
    if "service" in options.only:
        from speeds import service

        result |= service.measure(options.seconds)
    if "release" in options.only:
        from speeds import release

        result |= release.measure(options, lambda line: print(line, file=sys.stderr))
    print(text := json.dumps(result, indent=2))
    if options.json:
        options.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
