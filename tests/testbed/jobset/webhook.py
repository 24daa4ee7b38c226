"""Serves the admission rules to the API server."""

import base64
import json
import ssl
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.testbed import credentials, layout
from tests.testbed.jobset import admission, names

PORT = 9443
URL = f"https://127.0.0.1:{PORT}"
MUTATE = "/mutate"
VALIDATE = "/validate"
LISTENING = layout.STATE / "webhooks-listening"


def _mutate(request):
    patch = [{"op": "add", "path": "/spec", "value": admission.with_defaults(request["object"].get("spec", {}))}]
    return {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}


def _validate(request):
    jobset, old = request["object"], request.get("oldObject")
    errors = admission.update_errors(old, jobset) if old else admission.creation_errors(jobset)
    if not errors:
        return {"allowed": True}
    name = jobset["metadata"]["name"]
    causes = [{"reason": "FieldValueInvalid", "field": field, "message": message} for field, message in errors]
    listed = ", ".join(f"{field}: {message}" for field, message in errors)
    status = {
        "code": 422,
        "reason": "Invalid",
        "message": f'JobSet.{names.GROUP} "{name}" is invalid: [{listed}]',
        "details": {"name": name, "group": names.GROUP, "kind": "JobSet", "causes": causes},
    }
    return {"allowed": False, "status": status}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        decide = _mutate if self.path.startswith(MUTATE) else _validate
        body = json.dumps({**review, "response": {"uid": request["uid"], **decide(request)}}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def serve():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(credentials.CERTIFICATE, credentials.KEY)
    server = Server(("127.0.0.1", PORT), Handler)
    # Each handshake then happens in its request's thread.
    server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    LISTENING.touch()
    server.serve_forever()
