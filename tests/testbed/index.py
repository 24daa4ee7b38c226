"""A PEP 503 package index in the hub.

Pods get the project's pinned wheels, never torch, and every request of theirs is logged. Image builds get all wheels,
on the hub's loopback, and leave the log alone.
"""

import re
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

from tests.testbed import daemons, layout, wheels

PORT = 8080
URL = f"http://{layout.HUB_ADDRESS}:{PORT}/simple"
BUILD_URL = f"http://127.0.0.1:{PORT}/simple"
REQUEST_LOG = layout.LOGS / "index-requests.log"


def start():
    daemons.start("index", [sys.executable, "-m", __name__, wheels.FOLDER])
    daemons.wait_for("index", REQUEST_LOG.exists, "the package index to listen")


def requests():
    return REQUEST_LOG.read_text().splitlines()


def _project(name):
    return re.sub(r"[-_.]+", "-", name).lower()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.request_log:
            with self.server.request_log.open("a") as log:
                log.write(f"{self.path}\n")
        files = {wheel.name: wheel for wheel in self.server.folder.rglob("*.whl")}
        projects = {name: _project(name.partition("-")[0]) for name in files}
        match unquote(self.path).strip("/").split("/"):
            case ["simple"]:
                self._send_links({project: f"/simple/{project}/" for project in projects.values()})
            case ["simple", project] if _project(project) in projects.values():
                self._send_links({n: f"/files/{quote(n)}" for n in files if projects[n] == _project(project)})
            case ["files", name] if name in files:
                if self._send_headers("application/octet-stream", files[name].stat().st_size):
                    with files[name].open("rb") as wheel:
                        shutil.copyfileobj(wheel, self.wfile)
            case _:
                self.send_error(404)

    def do_HEAD(self):
        self.do_GET()

    def _send_links(self, links):
        anchors = "".join(f'<a href="{target}">{text}</a>\n' for text, target in sorted(links.items()))
        page = f"<!DOCTYPE html>\n<html><body>\n{anchors}</body></html>\n".encode()
        if self._send_headers("text/html", len(page)):
            self.wfile.write(page)

    def _send_headers(self, content_type, length):
        """Return whether a body should follow."""
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        return self.command == "GET"


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, address, folder, request_log=None):
        super().__init__((address, PORT), Handler)
        self.folder = folder
        self.request_log = request_log


def serve(folder):
    threading.Thread(target=Server("127.0.0.1", folder).serve_forever).start()
    for_pods = Server(layout.HUB_ADDRESS, folder / wheels.PINNED, REQUEST_LOG)
    REQUEST_LOG.touch()
    for_pods.serve_forever()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
