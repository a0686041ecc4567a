"""A real Apache Kafka (KRaft) on loopback, for `make kafka`, the tests and the benchmarks.

Needs Java 17 and Maven. The broker's jars are resolved once into .cache/.
"""

import argparse
import base64
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

VERSION = "4.3.1"
CACHE = Path(__file__).resolve().parent.parent / ".cache"
JARS = CACHE / f"kafka-{VERSION}"
START_SECONDS = 120
QUICK_START = ("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
SHORT_PAUSES = ("-Xms768m", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20")  # the collector that Kafka's own scripts choose
ARTIFACTS = (f"org.apache.kafka:kafka_2.13:{VERSION}", "org.slf4j:slf4j-simple:1.7.36")
DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>offbeat</groupId><artifactId>jars</artifactId><version>1</version><packaging>pom</packaging>
  <dependencies>{}</dependencies>
</project>
"""


def missing_tools() -> str | None:
    """What to install, if the broker cannot be started here."""
    absent = [tool for tool in (["java"] if JARS.is_dir() else ["java", "mvn"]) if not shutil.which(tool)]
    if not absent:
        return None
    return f"Kafka needs Java 17 and Maven ({', '.join(absent)} not found): apt install default-jre-headless maven"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def fetch_jars(name: str, artifacts: tuple[str, ...]) -> Path:
    """The folder that has them, and all that they need."""
    if not (CACHE / name).is_dir():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            listed = "".join(DEPENDENCY.format(*artifact.split(":")) for artifact in artifacts)
            (Path(folder) / "pom.xml").write_text(POM.format(listed))
            goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
            subprocess.run(["mvn", "-q", "-B", goal, "-DoutputDirectory=jars"], cwd=folder, check=True)
            if not (CACHE / name).is_dir():  # another process may have been quicker
                (Path(folder) / "jars").rename(CACHE / name)
    return CACHE / name


@dataclass(frozen=True)
class Extra:
    """For secured listeners beside the plain one, and for timings."""

    listeners: dict[str, tuple[str, int]] = field(default_factory=dict)  # by name: security protocol and port
    properties: dict[str, object] = field(default_factory=dict)
    formatting: tuple[str, ...] = ()  # arguments for the storage tool, such as --add-scram
    java: tuple[str, ...] = QUICK_START


class LocalKafka:
    """Keeps its data in `folder`, so it can be stopped and started again."""

    def __init__(
        self, folder: Path, port: int | None = None, extra: Extra | None = None, beside: Self | None = None
    ) -> None:
        """`beside` another, it is a second broker of that one's cluster."""
        self._extra = extra or Extra()
        self.folder, self.port = folder, port or free_port()
        self.bootstrap = f"127.0.0.1:{self.port}"
        self.log = folder / "broker.log"
        self._second, self._controller = bool(beside), beside._controller if beside else f"127.0.0.1:{free_port()}"
        self._cluster = beside._cluster if beside else base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        if _listening(self.port):
            raise RuntimeError(f"something already listens on {self.bootstrap}")
        fetch_jars(JARS.name, ARTIFACTS)
        self.folder.mkdir(parents=True, exist_ok=True)
        config = self.folder / "server.properties"
        config.write_text("".join(f"{key}={value}\n" for key, value in self._properties().items()))
        java = ["java", "-Xmx768m", *self._extra.java, "-cp", str(JARS / "*")]
        with self.log.open("w") as log:
            if not (self.folder / "data" / "meta.properties").exists():
                formatting = [
                    "kafka.tools.StorageTool",
                    "format",
                    f"--cluster-id={self._cluster}",
                    f"--config={config}",
                ]
                subprocess.run([*java, *formatting, *self._extra.formatting], stdout=log, stderr=log, check=True)
            self.process = subprocess.Popen([*java, "kafka.Kafka", str(config)], stdout=log, stderr=log)
        deadline = time.monotonic() + START_SECONDS
        while "Kafka Server started" not in self.log.read_text():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"Kafka did not start; see {self.log}")
            time.sleep(0.1)

    def stop(self) -> None:
        if self.process:
            self.process.terminate()
            try:
                self.process.wait(20)
            except subprocess.TimeoutExpired:
                self.process.kill()
                self.process.wait()

    def _properties(self) -> dict[str, object]:
        listeners = {"PLAINTEXT": ("PLAINTEXT", self.port)} | self._extra.listeners
        addresses = ",".join(f"{name}://127.0.0.1:{port}" for name, (_, port) in listeners.items())
        protocols = ",".join(f"{name}:{protocol}" for name, (protocol, _) in listeners.items())
        return {
            "process.roles": "broker" if self._second else "broker,controller",
            "node.id": 2 if self._second else 1,
            "controller.quorum.voters": f"1@{self._controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": addresses if self._second else f"{addresses},CONTROLLER://{self._controller}",
            "advertised.listeners": addresses,
            "listener.security.protocol.map": f"{protocols},CONTROLLER:PLAINTEXT",
            "log.dirs": (self.folder / "data").as_posix(),
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "log.cleaner.dedupe.buffer.size": 16 * 2**20,
            "log.retention.check.interval.ms": 30_000,
            # After a crash, the broker can register again only once its old session has lapsed.
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 4000,
            **self._extra.properties,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=9092)
    parser.add_argument("--folder", type=Path, default=CACHE / "kafka-data")
    arguments = parser.parse_args()
    if advice := missing_tools():
        sys.exit(advice)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    broker = LocalKafka(arguments.folder.resolve(), arguments.port)
    try:
        broker.start()
        print(
            f"Apache Kafka {VERSION} is at {broker.bootstrap}, with data in {broker.folder}. Ctrl-C stops it.",
            flush=True,
        )
        sys.exit(broker.process and broker.process.wait())
    except RuntimeError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass
    finally:
        broker.stop()


if __name__ == "__main__":
    main()
