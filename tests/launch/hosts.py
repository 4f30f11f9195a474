"""Machines for tests: each has its own addresses and processes, and no route but to the others."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.launch.jobs import clean_environment, until

# `ray start --address` needs the setting on under which Ray finds its own address by opening a socket towards
# a public DNS server. So this command is told its address, and the processes that it starts have it off.
# It leaves out the agents of `ray[default]`, which a busy machine may not start before Ray gives up on them.
RAY_WORKER = """
import os, sys
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
from ray._private import services, utils
from ray.scripts.scripts import main
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
assert services.node_ip_address_from_perspective
services.node_ip_address_from_perspective = lambda address=None, ip=sys.argv.pop(1): ip
utils.get_dashboard_dependency_error = ImportError
main()
"""
DRAIN = """
import sys, time, ray
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION as PREEMPTION
ray.init(address=sys.argv[1])
node = next(node["NodeID"] for node in ray.nodes() if node["NodeManagerHostname"] == sys.argv[2])
assert GcsClient(address=sys.argv[1]).drain_node(node, PREEMPTION, "spot", int(time.time() + 300) * 1000)[0]
"""
HOSTS = "127.0.0.1 localhost\n::1 localhost\n"


@functools.cache
def can_isolate():
    tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
    probe = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "true"]
    return tools and subprocess.run(probe, capture_output=True).returncode == 0


class Host:
    """Namespaces that last until their first process, `cat`, sees its input close."""

    def __init__(self, name, folder, hidden=(), hosts=HOSTS):
        (folder / f"{name}.hosts").write_text(f"{hosts}127.0.0.1 {name}\n")
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        steps = ["ip link set lo up", f"hostname {name}", f"mount --bind {folder}/{name}.hosts /etc/hosts"]
        steps += [f"mount --bind {folder}/resolv.conf /etc/resolv.conf"]
        steps += [f"mount -t tmpfs tmpfs {path}" for path in ("/dev/shm", *hidden)]
        unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
        script = " && ".join([*steps, "echo up", "cat"])
        self._process = subprocess.Popen([*unshare, "bash", "-c", script + "; :"], stdin=-1, stdout=-1)
        assert self._process.stdout.readline() == b"up\n"
        self.pid = int(Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children").read_text())

    def enter(self, cwd="/"):
        """The words that make a command run here."""
        namespaces = ["--net", "--mount", "--uts", "--pid"]
        return ["nsenter", f"--target={self.pid}", *namespaces, "env", f"--chdir={cwd}"]

    def shell(self, script):
        return subprocess.run([*self.enter(), "sh", "-ec", script], check=True, stdout=-1, text=True).stdout

    @property
    def on(self):
        return self._process.returncode is None

    def power_off(self):
        if self.on:
            self._process.communicate()


class Cluster:
    """`ray start` on a head that runs no ranks, and on workers that do not see the folder `private`."""

    address = "10.77.0.1:6379"  # in namespaces of our own, so the port is free

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))
        self.private, self.shared = self.folder / "private", self.folder / "shared"
        self.private.mkdir()
        self.shared.mkdir()
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
        self.head = Host("head", self.folder)
        self.head.shell("ip link add br0 type bridge; ip addr add 10.77.0.1/24 dev br0; ip link set br0 up")
        self.workers, self._processes = {}, []

    def start_head(self, *flags):
        flags = ["--head", "--port=6379", "--node-ip-address=10.77.0.1", "--num-cpus=0", *flags]
        self._start(self.head, "head", ["-m", "ray.scripts.scripts"], flags)
        self.wait_until_up("head")

    def add_worker(self, gpus=0):
        number = len(self.workers) + 2
        name, ip = f"worker{number}", f"10.77.0.{number}"
        host = self.workers[name] = Host(name, self.folder, hidden=[self.private])
        veth = ["ip", "link", "add", name, "netns", self.head.pid, "type", "veth", "peer", "eth0", "netns"]
        subprocess.run(list(map(str, [*veth, host.pid])), check=True)
        self.head.shell(f"ip link set {name} master br0 up")
        host.shell(f"ip addr add {ip}/24 dev eth0; ip link set eth0 up")
        flags = [f"--address={self.address}", f"--node-ip-address={ip}", "--num-cpus=2", f"--num-gpus={gpus}"]
        self._start(host, name, ["-c", RAY_WORKER, ip], flags)
        return name

    def drain(self, name):
        """The command that gives Ray a cloud's notice that it will take this node away."""
        return [*self.head.enter(), sys.executable, "-c", DRAIN, self.address, name]

    def wait_until_up(self, *names):
        for name in names:
            log = self.folder / f"{name}.log"
            until(lambda log=log: "Ray runtime started" in log.read_text() or "Traceback" in log.read_text())
            assert "Ray runtime started" in log.read_text(), log.read_text()

    def environment(self):
        """For Ray's own commands."""
        from gradhooks.launch.embedded import QUIET

        return QUIET | self.token | {"HOME": str(self.folder), "RAY_TMPDIR": str(self.private)}

    def _start(self, host, name, program, flags):
        env = (
            clean_environment()
            | self.environment()
            | {"RAY_worker_niceness": "0", "TMPDIR": str(self.private)}
        )
        env |= {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}
        del env["CUDA_VISIBLE_DEVICES"]
        common = ["--block", "--object-store-memory=80000000", '--resources={"TPU": 0}']
        with (self.folder / f"{name}.log").open("w") as log:
            words = [*host.enter(), sys.executable, "-u", *program, "start", *flags, *common]
            # Linux shares the CPU among sessions, and each rank has its own. In ours, a node would starve.
            node = subprocess.Popen(words, env=env, stdout=log, stderr=log, start_new_session=True)
        self._processes.append(node)

    def close(self):
        for host in (*self.workers.values(), self.head):
            host.power_off()
        for process in self._processes:
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
