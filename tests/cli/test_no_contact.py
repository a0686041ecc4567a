"""Offbeat contacts no address that its settings do not name, and leaves nothing in the user's home.

Commands run under strace, which sees the calls of native code and of child processes too. They run in a network
namespace that has only loopback, so nothing can leave even if a test fails.
"""

import os
import re
import shlex
import subprocess
import sys
from ipaddress import ip_address

import pytest
from opentelemetry import trace

from conftest import go_without
from helpers import ALERT, WARD_TOML
from offbeat.demo import ward
from web.test_api import ask, served

NAMESPACES = ("--user", "--map-root-user", "--net", "--mount")
# An empty /run hides the sockets of nscd and systemd-resolved, so that a name look-up has to go to port 53.
SET_UP = "{ip} link set lo up; mount --bind resolv.conf /etc/resolv.conf; mount -t tmpfs none /run"
SENDING_CALLS = "connect,sendto,sendmsg,sendmmsg"
DESTINATION = re.compile(r'sin6?_port=htons\((\d+)\)[^"}]*"([^"]+)"')
DNS_PORT = 53

# 192.0.2.1 is reserved for examples. The script gives it to its own namespace, and listens there itself.
CHATTY_SCRIPT = """
import ctypes, pathlib, socket, struct, subprocess, sys
subprocess.run([sys.argv[1], "address", "add", "192.0.2.1", "dev", "lo"], check=True)
server = socket.create_server(("192.0.2.1", 8443))
resolver = socket.socket(type=socket.SOCK_DGRAM)
resolver.bind(("127.0.0.1", 53))
libc = ctypes.CDLL(None)
address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", 8443, socket.inet_aton("192.0.2.1"))
libc.connect(libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0), address, len(address))
subprocess.run(["getent", "ahostsv4", "telemetry.invalid"])
(pathlib.Path.home() / "device-id").touch()
"""


@pytest.fixture
def traced(tmp_path, program):
    """Runs commands with a fresh home. Gives their contacts off loopback or with a resolver, and what they left."""
    if subprocess.run([program("unshare"), *NAMESPACES, "true"], check=False).returncode:
        go_without("this user may not make a network namespace")
    home = tmp_path / "home"
    home.mkdir()
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    strace = [program("strace"), "--follow-forks", "--seccomp-bpf", f"--trace={SENDING_CALLS}", "--output=calls"]

    def run(*commands):
        script = " && ".join(map(shlex.join, commands))
        inside = f"{SET_UP.format(ip=program('ip'))}; {shlex.join([*strace, 'sh', '-c', script])}"
        subprocess.run(["unshare", *NAMESPACES, "sh", "-ec", inside], cwd=tmp_path, env=environment, check=True)
        destinations = {(host, int(port)) for port, host in DESTINATION.findall((tmp_path / "calls").read_text())}
        contacts = {(host, port) for host, port in destinations if port == DNS_PORT or not ip_address(host).is_loopback}
        return contacts, sorted(path.relative_to(home).as_posix() for path in home.rglob("*"))

    return run


def test_the_demo_training_and_a_backtest_contact_no_one_and_leave_nothing_at_home(traced, tmp_path):
    ward.readings(beds=2, hours=12, seed=1).write_parquet(tmp_path / "ward.parquet")
    (tmp_path / "offbeat.toml").write_text(WARD_TOML + ALERT + "[training]\nmax_steps = 2\n")
    offbeat = [sys.executable, "-m", "offbeat"]
    contacts, left = traced(
        [*offbeat, "demo", "--seconds", "1"],
        [*offbeat, "train", "ward.parquet", "-c", "offbeat.toml", "-o", "model"],
        [*offbeat, "backtest", "ward.parquet", "-c", "offbeat.toml", "-m", "model", "-o", "results"],
    )
    assert (tmp_path / "results" / "report.html").exists()
    assert contacts == set()
    # Our compiled code is kept there if the installation is read-only.
    assert [name for name in left if name != ".cache" and not name.startswith(".cache/numba")] == []


def test_the_trace_sees_native_code_a_child_process_and_a_stray_file(traced, program):
    contacts, left = traced([sys.executable, "-c", CHATTY_SCRIPT, program("ip")])
    assert contacts == {("192.0.2.1", 8443), ("127.0.0.1", DNS_PORT)}
    assert left == ["device-id"]


def test_requests_reach_no_tracer_that_the_environment_sets_up(monkeypatch):
    asked_by = []

    class Provider(trace.TracerProvider):
        def get_tracer(self, name, *args, **kwargs):
            asked_by.append(name)
            return trace.NoOpTracer()

    monkeypatch.setattr(trace, "get_tracer_provider", Provider)
    assert ask(served()).status_code == 200
    assert asked_by == []
