"""A real Kubernetes API server, with etcd and the Job controller, on loopback. It has no nodes."""

import contextlib
import itertools
import json
import os
import secrets
import socket
import subprocess
import time

from conftest import TOOLS

PROGRAMS = TOOLS / "kubernetes/bin"


# The kernel deals out higher ports, so one of those could be taken before its server binds it.
PORTS = itertools.count(10_000 + os.getpid() % 90 * 100)


def free_port():
    """Never the same one twice."""
    for port in PORTS:
        with socket.socket() as trial, contextlib.suppress(OSError):
            trial.bind(("127.0.0.1", port))
            return port


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "kubeconfig"

    def run(self, *arguments, text=None):
        own = [f"--kubeconfig={self.config}", f"--cache-dir={self.folder / 'cache'}"]
        return subprocess.run(
            [PROGRAMS / "kubectl", *own, *arguments],
            input=text,
            env={},
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )

    def __call__(self, *arguments, text=None):
        """The result of a call that must succeed, and without a warning."""
        done = self.run(*arguments, "-o", "json", "--warnings-as-errors", text=text)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def make_namespace(self, name, level):
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        metadata = {"name": name, "labels": labels}
        text = json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        self("create", "-f", "-", text=text)


@contextlib.contextmanager
def start_cluster(folder):
    cluster, token, port = Cluster(folder), secrets.token_hex(16), free_port()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True, capture_output=True)
    server = {"server": f"https://127.0.0.1:{port}"}
    server["certificate-authority"] = str(folder / "apiserver.crt")
    config = {"apiVersion": "v1", "kind": "Config", "current-context": "own"}
    config["clusters"] = [{"name": "own", "cluster": server}]
    config["users"] = [{"name": "own", "user": {"token": token}}]
    config["contexts"] = [{"name": "own", "context": {"cluster": "own", "user": "own"}}]
    cluster.config.write_text(json.dumps(config))

    with contextlib.ExitStack() as started:

        def start(program, **options):
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
            log = started.enter_context((folder / f"{program}.log").open("w"))
            process = subprocess.Popen([PROGRAMS / program, *flags], env={}, stdout=log, stderr=log)
            started.enter_context(process)
            started.callback(process.kill)
            return process

        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peers,
        )
        api = start(
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            secure_port=port,
            cert_dir=folder,
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            service_account_issuer="weft",
            service_account_key_file=folder / "key",
            service_account_signing_key_file=folder / "key",
            service_cluster_ip_range="10.96.0.0/24",
            disable_admission_plugins="ServiceAccount",  # Its controller isn't running.
        )

        def is_ready():
            assert api.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
            return cluster.run("get", "--raw", "/readyz").returncode == 0

        wait_until(is_ready)
        start(
            "kube-controller-manager",
            kubeconfig=cluster.config,
            controllers="job",
            leader_elect="false",
            secure_port=0,
        )
        yield cluster
