"""The bed's certificate, keys, tokens and kubeconfig files, all made afresh by each `up`."""

import base64
import json
import secrets

from tests.testbed import layout
from tests.testbed.commands import run

FOLDER = layout.STATE / "credentials"
# Self-signed: it is the authority, the API server's certificate as server and as client, and the webhooks'.
CERTIFICATE = FOLDER / "server.crt"
KEY = FOLDER / "server.key"
SERVICE_ACCOUNT_KEY = FOLDER / "service-accounts.key"
TOKENS = FOLDER / "tokens.csv"
# Components have a user of their own, so that the API server's metrics tell them from a test.
COMPONENT_KUBECONFIG = FOLDER / "component.kubeconfig"


def create():
    FOLDER.mkdir(mode=0o700)
    addresses = (layout.HUB_ADDRESS, layout.API_SERVICE_ADDRESS, "127.0.0.1")
    names = ("kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local")
    alternatives = ",".join([*(f"IP:{address}" for address in addresses), *(f"DNS:{name}" for name in names)])
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "365", "-subj", f"/CN={layout.NAME}"),
        *("-addext", f"subjectAltName={alternatives}"),
        *("-addext", "keyUsage=digitalSignature,keyEncipherment,keyCertSign"),
        *("-keyout", KEY, "-out", CERTIFICATE),
    )
    run("openssl", "genrsa", "-out", SERVICE_ACCOUNT_KEY, "2048")
    cluster = {"server": layout.SERVER, "certificate-authority-data": authority_data()}
    lines = []
    for user, path in (("admin", layout.KUBECONFIG), ("component", COMPONENT_KUBECONFIG)):
        token = secrets.token_hex(24)
        lines.append(f"{token},{user},{user},system:masters\n")
        write_kubeconfig(path, cluster, user, token, "default")
    TOKENS.write_text("".join(lines))


def authority_data():
    return base64.b64encode(CERTIFICATE.read_bytes()).decode()


def component_token():
    return json.loads(COMPONENT_KUBECONFIG.read_text())["users"][0]["user"]["token"]


def write_kubeconfig(path, cluster, user, token, namespace):
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "testbed", "cluster": cluster}],
        "users": [{"name": user, "user": {"token": token}}],
        "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": user, "namespace": namespace}}],
        "current-context": "testbed",
    }
    path.touch(mode=0o600)
    path.write_text(json.dumps(config, indent=2))
