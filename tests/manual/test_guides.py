"""The manual's commands, run as written but on ports of their own."""

import argparse
import json
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest
from test_docs import PAGES, ROOT, blocks, page

from deployment import HTTP, eventually
from local_kafka import free_port
from offbeat import TrainedModel
from offbeat.demo import ward

# The clone is installed already, `make test` is this, and `make up` needs a container engine: those are only planned.
MAKE = """
make() {{
  case $1 in
    demo) set -- demo "ARGS=--seconds 1 --port {demo}" ;;
    kafka) set -- kafka "ARGS=--port {kafka} --folder $PWD/kafka" ;;
    *) set -- --dry-run "$@" ;;
  esac
  command make -C {root} --old-file=.venv/.installed BIN={bin} "$@"
}}
"""
FOLLOWED = {"README.md", "learning.md", "operations.md", "icu.md", "weather.md", "outside.md", "network.md"}


class Terminal:
    def __init__(self, folder):
        self.folder, self._shells = folder, []
        self.ports = {usual: str(free_port()) for usual in ("8750", "9092", "1883")}
        (folder / ".venv").symlink_to(sys.prefix)

    def follow(self, text):
        """Saves each block that the text gives a name, runs the `sh` ones in one shell, and returns what it printed."""
        text = re.sub(r"\b(8750|9092|1883)\b", lambda found: self.ports[found[0]], text)
        for name, content in re.findall(r"Save .*? as `([\w.]+)`.*?```\w+\n(.*?)```", text, re.DOTALL):
            (self.folder / name).write_text(content, encoding="utf-8")
        places = {"root": ROOT, "bin": Path(sys.prefix) / "bin"}
        make = MAKE.format(
            demo=free_port(), kafka=self.ports["9092"], **{k: shlex.quote(str(v)) for k, v in places.items()}
        )
        environment = os.environ | {"OFFBEAT_HTTP__PORT": self.ports["8750"], "no_proxy": "127.0.0.1", "COLUMNS": "200"}
        environment |= {"OFFBEAT_TRAINING__MAX_STEPS": "20", "PATH": f"{places['bin']}:{os.environ['PATH']}"}
        with (printed := self.folder / f"printed-{len(self._shells)}").open("w") as out:
            command = ["bash", "-exc", make + "".join(blocks(text, "sh"))]
            shell = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=out, stderr=out, start_new_session=True
            )
        self._shells.append(shell)
        with suppress(subprocess.TimeoutExpired):
            shell.wait(600)
        assert shell.poll() == 0, printed.read_text()[-3000:]
        return printed.read_text()

    def get(self, path):
        return HTTP.get(f"http://127.0.0.1:{self.ports['8750']}/api/{path}").json()

    def close(self):
        for shell in self._shells:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


@pytest.fixture
def terminal(tmp_path, program):
    program("make"), program("curl")
    yield (terminal := Terminal(tmp_path))
    terminal.close()


def test_the_readme_and_then_the_model_commands(terminal, tmp_path):
    readings = ward.readings(beds=3, hours=120)
    later = pl.col("time") > pl.col("time").max() - pl.duration(hours=24)
    readings.filter(~later).write_csv(tmp_path / "past.csv")
    readings.filter(later).write_csv(tmp_path / "later.csv")
    terminal.follow((ROOT / "README.md").read_text(encoding="utf-8") + page("operations.md"))
    accepted = json.loads((tmp_path / "results/summary.json").read_text())["accepted"]
    assert accepted == len(readings.filter(later))
    eventually(lambda: terminal.get("overview")["readings"] == accepted, "what was published to be applied")
    trained = terminal.get("learning")["serving"]
    assert trained not in ("baseline", "pretrained")
    assert trained in terminal.follow(page("learning.md"))
    assert [event["action"] for event in terminal.get("learning")["events"]][:3] == ["given", "pinned", "unpinned"]


def test_the_icu_guide(terminal, java):
    terminal.follow(page("icu.md"))
    forecast = terminal.get("forecast?entity=stay-17")["variables"]
    assert {name: own["value"][0] for name, own in forecast.items()} == pytest.approx(
        {"HR": 112, "MAP": 58, "any_map": 58, "Temp": 38}, rel=0.1
    )
    eventually(lambda: [alert["rule"] for alert in terminal.get("overview")["alerts"]] == ["low_map"], "the alert")


def test_the_weather_guide(terminal, program):
    with subprocess.Popen([program("mosquitto"), "-p", terminal.ports["1883"]], stderr=subprocess.PIPE) as broker:
        try:
            assert any(b" running" in line for line in broker.stderr)
            forecast = json.loads(
                re.search(r"^offbeat/forecasts/roof (.*)", terminal.follow(page("weather.md")), re.M)[1]
            )
            assert forecast["variables"].keys() == {"temperature", "wind_dir", "rain"}
            assert forecast["variables"]["temperature"]["value"][0] == pytest.approx(-1)
            eventually(
                lambda: [alert["rule"] for alert in terminal.get("overview")["alerts"]] == ["frost"], "the alert"
            )
        finally:
            broker.kill()


def test_the_guide_to_an_outside_forecast(terminal, tmp_path):
    assert "temperature is guided by outside_temperature" in terminal.follow(page("outside.md"))
    assert json.loads((tmp_path / "results/summary.json").read_text())["relative_mae"] < 0.3
    assert terminal.get("forecast?entity=s0")["variables"].keys() == {"temperature"}


def test_the_guide_to_a_network(terminal, tmp_path):
    assert "lists 16 entities, with latitude, longitude" in terminal.follow(page("network.md"))
    assert TrainedModel.load(tmp_path / "model").encoder.neighbours == "placed"
    assert terminal.get("forecast?entity=s5")["variables"].keys() == {"temperature"}


def test_every_other_command_is_a_benchmarks_and_its_arguments_are_understood(monkeypatch):
    """The benchmarks take hours, so each is stopped once it has read its command line."""

    class Understood(Exception):
        pass

    def parse_and_stop(parser, arguments=None, parse=argparse.ArgumentParser.parse_args):
        raise Understood(parse(parser, arguments))

    texts = {path.name: path.read_text(encoding="utf-8") for path in PAGES}
    others = "".join(block for name in texts.keys() - FOLLOWED for block in blocks(texts[name], "sh"))
    assert all(
        line.startswith(("python bench/", "pip install '.[bench]'")) for line in filter(None, others.splitlines())
    )
    commands = set(re.findall(r"python (bench/[^`#\n]+)", "".join(texts.values())))
    assert commands
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    for command in commands:
        monkeypatch.setattr(sys, "argv", shlex.split(command))
        with pytest.raises(Understood):
            runpy.run_path(ROOT / sys.argv[0], run_name="__main__")
