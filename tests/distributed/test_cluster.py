import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

# Every Python process of the Ray under test notes, and refuses, any address but loopback.
GUARD = """
import os, sys

def guard(event, args):
    address = {"socket.connect": args[1:], "socket.getaddrinfo": [args]}.get(event, [None])[0]
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost"):
        with open(os.environ["CONTACTS"], "a") as file:
            print(address[0], file=file)
        raise OSError("not a loopback address")

sys.addaudithook(guard)
"""

HOST = """
import json, os, signal, sys
from symrl.distributed.cluster import connect
assert "ray" not in sys.modules
from symrl.distributed.cluster import imported
ray = imported() if sys.argv[1] == "by symrl" else __import__("ray")
before = dict(os.environ)
assert connect() is ray
address = ray.get_runtime_context().gcs_address
changed = [name for name in os.environ | before if os.environ.get(name) != before.get(name)]
os.environ["RAY_ADDRESS"] = "ignored, since Ray is in use"
assert connect().get(ray.remote(lambda: 7).remote()) == 7
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and "tensorflow" not in sys.modules
signal.signal(signal.SIGINT, signal.default_int_handler)
print(json.dumps([address, changed]), flush=True)
sys.stdin.read()
"""

GUEST = """
from symrl import SymrlError
from symrl.distributed.cluster import connect
try:
    print(connect().get_runtime_context().gcs_address)
except SymrlError as error:
    print(type(error).__name__, error)
"""


@pytest.fixture
def environ(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    variables = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    return variables | {"PYTHONPATH": str(tmp_path), "CONTACTS": str(tmp_path / "contacts")}


def guest(environ, address, before=""):
    command = [sys.executable, "-c", before + GUEST]
    done = subprocess.run(
        command, env=environ | {"RAY_ADDRESS": address}, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("imported", ["by symrl", "earlier"])
def test_a_local_ray_is_private_takes_guests_and_ends_on_ctrl_c(environ, tmp_path, imported):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOST, imported], env=environ, **pipes) as host:
        address, changed = json.loads(host.stdout.readline())
        assert set(changed) <= {"PYTHONBREAKPOINT"}  # Ray's debugger
        assert guest(environ, address) == address

        family = psutil.Process(host.pid).children(recursive=True)
        pids = {host.pid, *(process.pid for process in family)}
        listening = [
            ipaddress.ip_address(one.laddr.ip.removeprefix("::ffff:"))
            for one in psutil.net_connections()
            if one.pid in pids and one.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)
        ]
        assert len(listening) >= 3 and all(ip.is_loopback for ip in listening), listening

        host.send_signal(signal.SIGINT)
        host.wait(300)
    _, alive = psutil.wait_procs(family, timeout=30)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert not (tmp_path / "contacts").exists()


def test_a_cluster_that_cannot_be_reached_is_named(environ):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        answer = guest(environ, address)
    assert answer.startswith(f"UsageError Cannot join the Ray cluster at {address}: ")


def test_an_address_needs_a_port(environ):
    assert "HOST:PORT or auto, got 'localhost'" in guest(environ, "localhost")


def test_missing_ray_gives_the_install_command(environ):
    answer = guest(environ, "", before="import sys; sys.modules['ray'] = None")
    assert answer.startswith("MissingExtraError") and '"symrl[ray]"' in answer


def test_rays_private_names_may_be_missing_but_not_all_that_keep_it_private(monkeypatch):
    from ray._private import node, ray_constants, services

    from symrl import UsageError
    from symrl.distributed import cluster

    monkeypatch.delattr(ray_constants, "ENABLE_RAY_CLUSTER")
    monkeypatch.delattr(services, "start_api_server")
    with cluster._on_loopback(), cluster._without_api_server():
        assert node.Node.start_api_server(None) == ("", None)
    monkeypatch.delattr(node.Node, "start_api_server")
    with pytest.raises(UsageError, match="ray start"), cluster._without_api_server():
        pass
