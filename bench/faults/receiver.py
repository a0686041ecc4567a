"""A webhook's receiver, which can be made to fail."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Receiver:
    def __init__(self) -> None:
        self.taken: list[dict] = []
        self.down_until, receiver = 0.0, self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                alert = json.loads(self.rfile.read(int(self.headers["content-length"])))
                if up := time.monotonic() >= receiver.down_until:
                    receiver.taken.append(alert)
                self.send_response(204 if up else 503)
                self.end_headers()

            def log_message(self, *details: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *request: None  # a worker was killed as it sent
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
