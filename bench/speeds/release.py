"""Today's code beside an earlier commit's, through each interface. It needs the repository's history."""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from offbeat.base.durations import SECOND
from offbeat.settings import KafkaSettings
from speeds.interfaces import INTERFACES

RELEASE, ROOT = "ef05ee4", Path(__file__).parents[2]
TASKS = ("weather-rolling", "icu-rolling")
ROWS = (*INTERFACES, "recovery", *TASKS)


def _run(tree: Path, *arguments: object) -> dict | float:
    paths = os.pathsep.join(str(tree / name) for name in ("engine", "models", "connectors", "deploy"))
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": paths}
    output = subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(["{}", *re.findall(r"(?m)\{.*\}|^\d[\d.e-]*$", output)][-1])  # Maven may have written too


def _interface(name: str, tree: Path, folder: Path, options: Namespace) -> dict[str, float]:
    return {name: _run(tree, ROOT / "bench/speeds/interfaces.py", name, folder)}


def _recovery(name: str, tree: Path, folder: Path, options: Namespace) -> dict[str, float]:
    found = _run(tree, tree / "bench/scale.py", "--entities", 10_000)
    waited = KafkaSettings.model_fields["session_timeout"].default / SECOND
    return {
        name: found["seconds_to_serve_with_compiled_code_kept"] - waited,
        "window_bytes_per_reading": found["window_bytes_per_reading"],
    }


def _task(name: str, tree: Path, folder: Path, options: Namespace) -> dict[str, float]:
    found = _run(tree, tree / "bench/accuracy.py", name, "--rows", "offbeat", "--data", options.data, "--work", folder)
    seconds = {f"{name} {part}": found[part]["seconds"] for part in ("train", "backtest")}
    return seconds | {f"{name} error": found["relative_mae"]}


def measure(options: Namespace, report: Callable[[str], None]) -> dict[str, object]:
    """Each figure is the release's over today's, so more is better.

    The demo goes first, on each side as `make install` leaves it. That compiles the release's loops for the rest.
    """
    costs, rows = dict[str, list[float]](), options.rows or ROWS
    with tempfile.TemporaryDirectory() as temporary:
        subprocess.run(["git", "archive", "-o", archive := Path(temporary) / "tar", RELEASE], cwd=ROOT, check=True)
        with tarfile.open(archive) as files:
            files.extractall(earlier := Path(temporary) / "release", filter="data")
        _run(ROOT, "-m", "offbeat.warm_up")
        for name in ["demo", *(row for row in rows if row != "demo" and (options.data or row not in TASKS))]:
            timed = _task if name in TASKS else _recovery if name == "recovery" else _interface
            for tree in (earlier, ROOT):
                for key, cost in timed(name, tree, Path(tempfile.mkdtemp(dir=temporary)), options).items():
                    costs.setdefault(key, []).append(float(f"{cost:.4g}"))
                    report(f"{key}: {costs[key]}")
    return {"vs_release": {key: round(old / new, 2) for key, (old, new) in costs.items()}, "release_and_today": costs}
