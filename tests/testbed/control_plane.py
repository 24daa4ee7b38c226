"""etcd, the API server, the controller manager, the scheduler and CoreDNS, all in the hub."""

from tests.testbed import capacity, credentials, daemons, layout, tools
from tests.testbed.api import Api

ETCD = "http://127.0.0.1:2379"
# Six missed heartbeats. Kubelets and the control plane outrank the pods for the CPU, so load does not miss any.
NODE_GRACE_SECONDS = 12


def _start(name, *arguments):
    daemons.start(name, [*daemons.URGENT, tools.BIN / name, *arguments])


def start_etcd():
    # The data lives on a tmpfs of etcd's own: a benchmark that floods the disk cannot stall it.
    data = layout.STATE / "etcd"
    data.mkdir()
    on_tmpfs = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o mode=700 tmpfs "$0" && exec "$@"', data]
    etcd = [tools.BIN / "etcd", f"--data-dir={data}", f"--listen-client-urls={ETCD}", f"--advertise-client-urls={ETCD}"]
    daemons.start("etcd", [*daemons.URGENT, *on_tmpfs, *etcd])


def start_api_server():
    _start(
        "kube-apiserver",
        f"--etcd-servers={ETCD}",
        f"--advertise-address={layout.HUB_ADDRESS}",
        "--secure-port=443",
        f"--tls-cert-file={credentials.CERTIFICATE}",
        f"--tls-private-key-file={credentials.KEY}",
        f"--token-auth-file={credentials.TOKENS}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
        f"--service-account-key-file={credentials.SERVICE_ACCOUNT_KEY}",
        f"--service-account-signing-key-file={credentials.SERVICE_ACCOUNT_KEY}",
        f"--service-cluster-ip-range={layout.SERVICE_RANGE}",
        f"--kubelet-client-certificate={credentials.CERTIFICATE}",
        f"--kubelet-client-key={credentials.KEY}",
        "--kubelet-preferred-address-types=InternalIP",
        "--allow-privileged",
        *capacity.API_SERVER_FLAGS,
    )
    with Api() as api:
        daemons.wait_for("kube-apiserver", lambda: api.answers("/readyz"), "the API server to be ready")


def start_controllers():
    common = (f"--kubeconfig={credentials.COMPONENT_KUBECONFIG}", "--leader-elect=false", "--secure-port=0")
    _start("kube-scheduler", *common)
    _start(
        "kube-controller-manager",
        *common,
        f"--root-ca-file={credentials.CERTIFICATE}",
        f"--service-account-private-key-file={credentials.SERVICE_ACCOUNT_KEY}",
        f"--flex-volume-plugin-dir={layout.STATE / 'volume-plugins'}",
        "--node-monitor-period=1s",
        f"--node-monitor-grace-period={NODE_GRACE_SECONDS}s",
        "--kube-api-qps=200",
        "--kube-api-burst=400",
    )
    # The account reappears once the controllers are at work.
    account = "/api/v1/namespaces/kube-public/serviceaccounts/default"
    with Api() as api:
        if api.find(account):
            api.call("DELETE", account)
        daemons.wait_for("kube-controller-manager", lambda: api.find(account), "the controllers to start")


def stop_controllers():
    daemons.stop("kube-controller-manager")
    daemons.stop("kube-scheduler")


def start_dns():
    corefile = layout.STATE / "Corefile"
    corefile.write_text(
        f""".:53 {{
    bind {layout.HUB_ADDRESS}
    kubernetes cluster.local in-addr.arpa ip6.arpa {{
        kubeconfig {credentials.COMPONENT_KUBECONFIG} testbed
    }}
}}
"""
    )
    _start("coredns", "-conf", corefile)


def restart_api_server():
    # The controllers go with it, as in an upgrade. Left running, they would take the silence for four lost nodes.
    stop_controllers()
    daemons.stop("kube-apiserver")
    start_api_server()
    start_controllers()
