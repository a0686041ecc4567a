"""compose.yaml's Offbeat services, run outside containers, under a real Prometheus."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from deployment import HTTP, eventually
from helpers import record
from local_kafka import free_port

ROOT = Path(__file__).parents[2]
COMPOSE = yaml.safe_load((ROOT / "compose.yaml").read_text())
DASHBOARDS = [json.loads(path.read_text()) for path in sorted(ROOT.glob("deploy/grafana/dashboards/*.json"))]


def test_promtool_passes_the_configuration_and_the_rules_tests(program):
    for arguments in (
        ["check", "config", "deploy/prometheus/prometheus.yml"],
        ["test", "rules", "tests/alerts_test.yml"],
    ):
        subprocess.run([program("promtool"), *arguments], cwd=ROOT, check=True)
    rules = re.findall(r"alert: (\w+)", (ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert set(rules) == set(re.findall(r'alertname="(\w+)"', (ROOT / "tests/alerts_test.yml").read_text()))


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not installed")
def test_compose_accepts_the_file_and_it_is_closed_to_the_network():
    command = ["docker-compose", "--profile", "gpu", "config", "--format", "json"]
    services = json.loads(subprocess.run(command, cwd=ROOT, check=True, capture_output=True).stdout)["services"]
    assert services.keys() == {"kafka", "offbeat", "offbeat-gpu", "feed", "prometheus", "grafana"}
    for service in services.values():
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(Path(mount["source"]).exists() for mount in service["volumes"] if mount["type"] == "bind")
        assert not [name for name in service.get("environment", ()) if "PASSWORD" in name]


def test_a_single_figure_is_of_now_and_not_the_last_that_there_was():
    stats = [panel for dashboard in DASHBOARDS for panel in dashboard["panels"] if panel["type"] == "stat"]
    assert {(target["instant"], target["range"]) for panel in stats for target in panel["targets"]} == {(True, False)}


def as_run(name, deployment):
    """A service's arguments and environment, with this test's broker, group and loopback."""
    service = COMPOSE["services"][name]
    mounts = {target: str(ROOT / source) for source, target, _ in (mount.split(":") for mount in service["volumes"])}
    local = {"BOOTSTRAP": deployment.bootstrap, "GROUP": deployment.name}
    local |= {"INPUT": deployment.kafka.input, "OUTPUT": deployment.kafka.output}
    environment = service["environment"] | {f"OFFBEAT_KAFKA__{key}": value for key, value in local.items()}
    environment |= {"OFFBEAT_HTTP__HOST": "127.0.0.1", "OFFBEAT_HTTP__TOKEN": "token"}
    return [mounts.get(argument, argument) for argument in service["command"]], environment


def test_two_workers_and_the_feed_fill_every_dashboard_and_add_up(deployment, program, tmp_path):
    (run, option, deployment.config_file), environment = as_run("offbeat", deployment)
    assert (run, option) == ("run", "-c")
    workers = [deployment.start(wait=False, environment=environment) for _ in range(2)]
    scraping = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
    del scraping["scrape_configs"][0]["dns_sd_configs"]
    scraping["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{worker.port}" for worker in workers]}]
    scraping |= {"global": {"scrape_interval": "1s"}, "rule_files": [str(ROOT / "deploy/prometheus/alerts.yml")]}
    (tmp_path / "prometheus.yml").write_text(yaml.dump(scraping))
    address = f"127.0.0.1:{free_port()}"
    arguments, environment = as_run("feed", deployment)
    eventually(lambda: all(worker.ready() for worker in workers), "both workers")
    prometheus = subprocess.Popen(
        [
            program("prometheus"),
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ],
        cwd=tmp_path,
        stderr=subprocess.DEVNULL,
    )
    feed = subprocess.Popen(
        [sys.executable, "-m", "offbeat", *arguments, "--speed", "5000", "--seconds", "1800"],
        env=os.environ | environment,
    )

    def query(expression):
        try:
            text = expression.replace("$__rate_interval", "5m").replace("$window", "5m")
            reply = HTTP.get(f"http://{address}/api/v1/query", params={"query": text})
        except httpx.TransportError:
            return []
        assert reply.status_code in (200, 503), reply.text
        values = [float(found["value"][1]) for found in reply.json()["data"]["result"]] if reply.is_success else []
        return [value for value in values if math.isfinite(value)]

    def from_page(worker, path, **params):
        return HTTP.get(
            f"http://127.0.0.1:{worker.port}/api/{path}", params=params, headers={"Authorization": "Bearer token"}
        )

    try:
        eventually(lambda: query("count(offbeat_readings_total > 0)") == [2], "both to be scraped")
        deployment.send([b"{", record(0, None)])
        for panel in (panel for dashboard in DASHBOARDS for panel in dashboard["panels"]):
            for target in panel["targets"]:
                eventually(lambda target=target: query(target["expr"]), f"{panel['title']}: {target['expr']}")
        rules = (ROOT / "deploy/prometheus/alerts.yml").read_text()
        assert [name for name in set(re.findall(r"offbeat_\w+", rules)) if not query(name)] == []
        for worker in workers:
            subprocess.run([program("promtool"), "check", "metrics"], input=worker.get("/metrics").content, check=True)
        assert feed.poll() is None
        feed.terminate(), feed.wait()
        sent = [json.loads(one.value) for one in deployment.read(deployment.kafka.input) if one.key]
        staying = {one["entity"] for one in sent} - {
            one["entity"] for one in sent if "close" in one
        }  # a bed may be empty

        def everything_agrees():
            totals = [from_page(worker, "overview").json() for worker in workers]
            applied = query("sum(offbeat_readings_total)")
            return [[total["readings"], total["workers"]] for total in totals] == [[*applied, 2]] * 2

        eventually(everything_agrees, "either page and Prometheus to count every reading")

        def listed(worker):
            return sorted(row["entity"] for row in from_page(worker, "entities").json()["entities"])

        eventually(lambda: list(map(listed, workers)) == [sorted(staying)] * 2, "either page to list every stay")
        assert {from_page(workers[0], "entity", entity=name).json()["entity"] for name in staying} == staying
    finally:
        for process in (feed, prometheus):
            process.kill(), process.wait()
