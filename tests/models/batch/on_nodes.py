"""A Ray head and two workers, each in namespaces of its own, on a bridge with no route out.

test_ray.py runs it inside a network namespace: python -m tests.models.batch.on_nodes network ...
"""

import os
import secrets
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

NODES = {"head": "10.77.0.1", "first": "10.77.0.2", "second": "10.77.0.3"}
ADDRESS = f"{NODES['head']}:6379"
NODE = os.environ.get("PCIR_TEST_NODE")


# For sitecustomize.py: the first worker to open each of these files takes its whole node down.
DEADLY = """
import time

def die(event, arguments):
    node, here = os.environ.get("PCIR_TEST_NODE", "head"), os.path.dirname(__file__)
    if event == "open" and node != "head" and str(arguments[0]).endswith(("own.png", "2.tiff")):
        grave = "grave-" + str(arguments[0]).rpartition(".")[2]
        if not os.path.exists(os.path.join(here, grave)):
            note(grave, node)
            os.unlink(os.path.join(here, f"{node}-is-up"))
            time.sleep(600)

sys.addaudithook(die)
"""


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def network(folder, *arguments):
    """Wire up the nodes, and run them. A worker that dies comes back, as a machine might."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    (folder / "nsswitch.conf").write_text("hosts: files\n")
    shell(f"""
        mount --bind {folder}/nsswitch.conf /etc/nsswitch.conf
        mount --bind /dev/null /etc/resolv.conf
        mount -t tmpfs tmpfs /run
        ip link add switch up type bridge
    """)
    for node, address in NODES.items():
        shell(f"""
            ip netns add {node}
            ip link add to-{node} up master switch type veth peer name eth0 netns {node}
            ip -n {node} address add {address}/24 dev eth0
            ip -n {node} link set eth0 up
            ip -n {node} link set lo up
            test -z "$(ip -n {node} route show default)"
            mkdir {folder}/home-{node}
            echo {{}} > {folder}/home-{node}/ray_bootstrap_config.yaml
        """)
    shared = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()} | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "none",  # A head sends one report even with statistics off.
    }

    def run(node):
        role = "head" if node == "head" else "worker"
        own = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        subprocess.run(
            [
                "ip",
                "netns",
                "exec",
                node,
                *own,
                sys.executable,
                "-m",
                __spec__.name,
                role,
                folder,
                *arguments,
            ],
            env=shared | {"HOME": f"{folder}/home-{node}", "PCIR_TEST_NODE": node},
            check=True,
        )

    def keep_up(node):
        while not (folder / "done").exists():
            run(node)

    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(keep_up, node) for node in NODES if node != "head"]
        try:
            run("head")
        finally:
            (folder / "done").touch()
    for worker in workers:
        worker.result()


def start_ray(*options):
    """Run `ray start` on a disk of this node's own."""
    shell('mount -t tmpfs tmpfs "$TMPDIR"')
    from ray.scripts.scripts import start

    # Ray finds its own address by the route to a public one, unless it is told not to form
    # clusters. So its processes are told that, and this one is given the answer.
    with (
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
        patch("ray._private.services.node_ip_address_from_perspective", return_value=NODES[NODE]),
    ):
        memory = f"--object-store-memory={200 * 2**20}"
        start.main([*options, f"--node-ip-address={NODES[NODE]}", memory], standalone_mode=False)


def wait(folder, condition):
    while not (condition() or (folder / "done").exists()):
        time.sleep(0.2)


def worker(folder, bundle, *_):
    """When this process ends, the system kills all the others of its node."""
    shell(f"mount -t tmpfs tmpfs {bundle}")  # The model must come from the head.
    wait(folder, (folder / "head-is-up").exists)
    if not (folder / "done").exists():
        start_ray(f"--address={ADDRESS}", "--num-cpus=1")
        (is_up := folder / f"{NODE}-is-up").touch()
        wait(folder, lambda: not is_up.exists())
    os._exit(0)


def head(folder, bundle, manifest, slides):
    start_ray("--head", "--num-cpus=0", "--include-dashboard=false")
    (folder / "head-is-up").touch()
    for command in (
        ["score", bundle, manifest, "--out", folder / "nodes.csv"],
        ["slide", bundle, slides, "--out", folder / "nodes", "--model-mpp", "1"],
    ):
        wait(folder, lambda: len(list(folder.glob("*-is-up"))) == len(NODES))
        subprocess.run([sys.executable, "-m", "pcir_cli", *command, "--ray", ADDRESS], check=True)


if __name__ == "__main__":
    role, *paths = sys.argv[1:]
    {"network": network, "head": head, "worker": worker}[role](*map(Path, paths))
