"""Finds the accuracy tasks: a folder with tasks.py and its data, named by --data or OFFBEAT_DATA."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, default=os.environ.get("OFFBEAT_DATA"), help="the folder with tasks.py")
    parser.add_argument("--work", type=Path, default=Path(".cache/bench"), help="where tasks and results are kept")


def _tasks(options: argparse.Namespace, *arguments: object) -> str:
    scripts = [options.data / "tasks.py", options.data.parent / "tasks.py"] if options.data else []
    script = next((path for path in scripts if path.is_file()), None)
    if script is None:
        sys.exit("this benchmark needs the folder with tasks.py: give --data, or set OFFBEAT_DATA")
    command = [sys.executable, "-B", str(script), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def make(options: argparse.Namespace, task: str) -> Path:
    """The task's folder, with train, stream and queries (.parquet) and offbeat.toml."""
    folder = options.work / task
    if not (folder / "offbeat.toml").exists():
        _tasks(options, "make", task, folder)
    return folder


def score(options: argparse.Namespace, task: str, forecasts: Path) -> dict[str, object]:
    return json.loads(_tasks(options, "score", task, forecasts))
