"""The programs that Offbeat talks to, on loopback: real ones, and a web server that answers as it is told."""

import getpass
import json
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from deployment import HTTP, eventually
from helpers import certify
from local_kafka import fetch_jars, free_port


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def certificates(folder, *names):
    """An authority named ca, and one that it has signed for each name."""
    certify(folder, "ca", "-noenc", "-addext", "keyUsage=keyCertSign,digitalSignature")
    signed = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    for name in names:
        certify(folder, name, "-noenc", "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost", *signed)


class Mosquitto:
    """With TLS, passwords, and sessions that outlast a restart."""

    def __init__(self, folder, program):
        self.folder, self.port, self._program = folder, free_port(), program
        folder.mkdir()
        certificates(folder, "broker")
        subprocess.run(
            [program("mosquitto_passwd"), "-b", "-c", folder / "passwords", "station", "hush-77"], check=True
        )
        lines = [
            f"user {getpass.getuser()}",
            f"listener {self.port} 127.0.0.1",
            "certfile broker.crt",
            "keyfile broker.key",
        ]
        (folder / "mosquitto.conf").write_text("\n".join([*lines, "password_file passwords", "persistence true\n"]))
        self.table = {
            "port": self.port,
            "ssl_cafile": str(folder / "ca.crt"),
            "username": "station",
            "password": "hush-77",
        }

    def start(self):
        self.process = subprocess.Popen(
            [self._program("mosquitto"), "-c", "mosquitto.conf"], cwd=self.folder, stderr=subprocess.DEVNULL
        )
        eventually(lambda: listening(self.port), "Mosquitto")

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def client(self, name, *arguments, **options):
        access = [
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "--cafile",
            "ca.crt",
            "-u",
            "station",
            "-P",
            "hush-77",
            "-q",
            "1",
        ]
        command = [self._program(f"mosquitto_{name}"), *access, *arguments]
        return subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, timeout=120, check=True, **options
        ).stdout

    def send(self, topic, records):
        self.client("pub", "-t", topic, "-l", input="".join(f"{json.dumps(one)}\n" for one in records))


class Alertmanager:
    def __init__(self, folder, program, notifies=None):
        """It posts its notifications for each entity to the address `notifies`, promptly."""
        self._folder, self._program, self.port = folder, program, free_port()
        self.url = f"http://127.0.0.1:{self.port}/api/v2/alerts"
        route = {"receiver": "pager", "group_by": ["entity"], "group_wait": "0s", "group_interval": "200ms"}
        receiver = {"name": "pager", "webhook_configs": [{"url": notifies}] if notifies else []}
        (folder / "alertmanager.yml").write_text(json.dumps({"route": route, "receivers": [receiver]}))

    def __enter__(self):
        options = [
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--cluster.listen-address=",
            "--storage.path=silences",
        ]
        command = [self._program("prometheus-alertmanager"), "--config.file=alertmanager.yml", *options]
        self._process = subprocess.Popen(command, cwd=self._folder, stderr=subprocess.DEVNULL)
        eventually(lambda: listening(self.port), "Alertmanager")
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.wait()

    def alerts(self):
        return HTTP.get(self.url).json()


class Hapi:
    """HAPI's MLLP client, over TLS with a client certificate. It parses each reply, and matches it to its message."""

    JARS = ("ca.uhn.hapi:hapi-base:2.6.0", "ca.uhn.hapi:hapi-structures-v251:2.6.0")

    def __init__(self, folder, port):
        bundle = ["openssl", "pkcs12", "-export", "-in", "sender.crt", "-inkey", "sender.key", "-out", "sender.p12"]
        subprocess.run([*bundle, "-passout", "pass:secret"], cwd=folder, check=True)
        source, jars = Path(__file__).with_name("Sender.java"), fetch_jars("hapi-2.6.0", self.JARS)
        command = ["java", "-XX:TieredStopAtLevel=1", "-cp", str(jars / "*"), source, str(port)]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self._process = subprocess.Popen(command, cwd=folder, text=True, stderr=subprocess.DEVNULL, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.communicate()

    def send(self, message):
        """Gives MSA-1."""
        print(message.replace("\r", "\t"), file=self._process.stdin, flush=True)
        return self._process.stdout.readline().strip()


@contextmanager
def web_server(answer, port=0):
    """`answer` takes a request, with its `body`, and gives a status and JSON; or writes to it, and gives None."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
            with suppress(OSError):
                if reply := answer(self):
                    body = reply[1] if isinstance(reply[1], bytes) else json.dumps(reply[1]).encode()
                    self.send_response(reply[0])
                    self.send_header("content-length", str(len(body)))
                    self.end_headers()
                    self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
