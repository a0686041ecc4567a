"""Finds the accuracy tasks: in a folder with tasks.py and its data, or for the ICU ones, in PhysioNet's own files."""

import argparse
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, default=os.environ.get("OFFBEAT_DATA"), help="the folder with tasks.py")
    parser.add_argument("--physionet", type=Path, help="or, for ICU tasks, the folder with PhysioNet 2012's three sets")
    parser.add_argument("--work", type=Path, default=Path(".cache/bench"), help="where tasks and results are kept")


def _script(options: argparse.Namespace) -> Path:
    scripts = [options.data / "tasks.py", options.data.parent / "tasks.py"] if options.data else []
    if script := next((path for path in scripts if path.is_file()), None):
        return script
    sys.exit("this benchmark needs data: give --physionet or --data, or set OFFBEAT_DATA")


def _tasks(options: argparse.Namespace, *arguments: object) -> str:
    maker = [Path(__file__).with_name("icu_tasks.py"), options.physionet] if options.physionet else [_script(options)]
    command = [sys.executable, "-B", *map(str, [*maker, *arguments])]
    finished = subprocess.run(command, check=False, stdout=subprocess.PIPE, text=True)
    if finished.returncode:
        sys.exit(finished.returncode)
    return finished.stdout


def module(options: argparse.Namespace) -> SimpleNamespace:
    """The names in tasks.py."""
    return SimpleNamespace(**runpy.run_path(str(_script(options))))


def physionet_source(options: argparse.Namespace) -> Path:
    """For `physionet.read`."""
    return options.physionet or _script(options).parent / "data" / "physionet2012.parquet"


def make(options: argparse.Namespace, task: str) -> Path:
    """The task's folder, with train, stream and queries (.parquet) and offbeat.toml."""
    folder = options.work / task
    if not (folder / "offbeat.toml").exists():
        _tasks(options, "make", task, folder)
    return folder


def score(options: argparse.Namespace, task: str, forecasts: Path, scorer: str = "score") -> dict[str, object]:
    return json.loads(_tasks(options, scorer, task, forecasts))
