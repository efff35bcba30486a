"""Simulates a cluster with namespaces: each host has its own network, name, pids and sshd.

It needs root. The hosts have the quirks of real ones: their interfaces have different names, their
own names resolve to loopback, all share one address on an unconnected bridge, and logins print a
banner. The hosts end when the process that made them does.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

SSHD = Path(__file__).parents[2] / "build/sshd/usr/sbin/sshd"
LOGIN = "login"
"""The login node, which runs no sshd and holds the network's bridges."""
SSH_PORT = 2222


def unavailable_reason() -> str | None:
    """Returns why this machine cannot run a cluster, or None if it can."""
    if os.geteuid() != 0:
        return "hosts in namespaces need root"
    if not SSHD.exists():
        return f"{SSHD} is missing; scripts/test unpacks it"
    trial = subprocess.run(
        ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "true"],
        capture_output=True,
        text=True,
        check=False,
    )
    return f"namespaces are not allowed: {trial.stderr.strip()}" if trial.returncode else None


class Cluster:
    """Host nodeN has 10.1.0.N and fd00::N on ethN, and 10.2.0.N on ib0."""

    def __init__(self, count: int) -> None:
        self.names = [f"node{number}" for number in range(1, count + 1)]
        self._stack = contextlib.ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._hosts: dict[str, subprocess.Popen[str]] = {}
        self._pids: dict[str, int] = {}
        try:
            self._build()
        except BaseException:
            self._stack.close()
            raise

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def on(self, host: str) -> list[str]:
        """Returns the prefix that runs a command on `host`, in the current folder."""
        spaces = ["--net", "--uts", "--mount", *([] if host == LOGIN else ["--pid"])]
        return ["nsenter", f"--target={self._pids[host]}", *spaces, "--wd=."]

    def roundelrun(self, host: str = LOGIN) -> list[str]:
        return [*self.on(host), "roundelrun", "-p", str(SSH_PORT), "-i", str(self.folder / "key")]

    def shell(self, host: str, script: str) -> str:
        return subprocess.check_output([*self.on(host), "sh", "-ec", script], text=True)

    def processes(self, host: str) -> list[str]:
        """Returns the names of the host's live processes, except its init and sshd."""
        found = []
        for status in Path(f"/proc/{self._pids[host]}/root/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                name, _, rest = status.read_text().partition("(")[2].rpartition(") ")
                if status.parent.name != "1" and name != "sshd" and not rest.startswith("Z"):
                    found.append(name)
        return found

    def bytes_sent(self, host: str, interface: str) -> int:
        table = Path(f"/proc/{self._pids[host]}/net/dev").read_text()
        return int(table.partition(f"{interface}:")[2].split()[8])

    def cut(self, host: str, rule: str = "iifname != lo") -> None:
        """Makes the host silently drop incoming packets that match the nftables `rule`."""
        chain = f"chain in {{ type filter hook input priority 0; {rule} drop; }}"
        self.shell(host, f"nft 'table inet cut {{ {chain}; }}'")

    def limit_rate(self, host: str, interface: str, rate: str) -> None:
        """Limits what the host sends on an interface. `rate` is in tc's form, such as "1gbit"."""
        self.shell(
            host, f"tc qdisc add dev {interface} root tbf rate {rate} burst 256k latency 20ms"
        )

    def kill(self, host: str) -> None:
        """Ends the host's init process, so that the kernel kills all its other processes."""
        self._hosts[host].communicate()
        self.names.remove(host)

    def _build(self) -> None:
        for key in ("key", "host_key"):
            keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(self.folder / key)]
            subprocess.run(keygen, check=True)
        (self.folder / ".bashrc").write_text("echo Welcome\n")
        (self.folder / "passwd").write_text(
            f"root:*:0:0::{self.folder}:/bin/bash\nsshd:*:65534:65534::/:/bin/false\n"
        )
        self._start(LOGIN)
        self.shell(
            LOGIN,
            """for net in 1 2; do ip link add name switch$net up type bridge; done
            ip address add 10.1.0.254/24 dev switch1
            ip address add fd00::fe/64 dev switch1 nodad""",
        )
        for number, host in enumerate(self.names, start=1):
            self._start(host)
            self._connect(host, number)

    def _start(self, host: str) -> None:
        entries = [f"10.1.0.{n} {name}" for n, name in enumerate(self.names, 1) if name != host]
        entries += ["127.0.0.1 localhost", f"127.0.1.1 {host}"]
        (self.folder / f"hosts.{host}").write_text("\n".join(entries) + "\n")
        (self.folder / "nsswitch").write_text("passwd: files\ngroup: files\nhosts: files\n")
        script = f"""
            read pid rest < /proc/self/stat
            {"" if host == LOGIN else "mount -t proc proc /proc"}
            mount -t sysfs sysfs /sys
            mount --bind {self.folder}/hosts.{host} /etc/hosts
            mount --bind {self.folder}/passwd /etc/passwd
            mount --bind {self.folder}/nsswitch /etc/nsswitch.conf
            mount -t tmpfs tmpfs /run && mkdir /run/sshd
            hostname {host}
            ip link set lo up
            echo $pid
            read end"""
        own_processes = [] if host == LOGIN else ["--pid", "--fork"]
        process = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", *own_processes, "sh", "-ec", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._hosts[host] = self._stack.enter_context(process)
        assert process.stdout is not None
        self._pids[host] = int(process.stdout.readline())

    def _connect(self, host: str, number: int) -> None:
        self.shell(host, "ip link add name docker0 up type bridge")
        for net, name in ((1, f"eth{number}"), (2, "ib0")):
            self.shell(
                LOGIN,
                f"ip link add name port{net}-{number} up master switch{net} "
                f"type veth peer name {name} netns {self._pids[host]}",
            )
        self.shell(
            host,
            f"""ip address add 172.17.0.1/16 dev docker0
            ip address add 10.1.0.{number}/24 dev eth{number}
            ip address add fd00::{number}/64 dev eth{number} nodad
            ip address add 10.2.0.{number}/24 dev ib0
            ip link set eth{number} up
            ip link set ib0 up
            {SSHD} -f /dev/null -p {SSH_PORT} -h {self.folder}/host_key -o StrictModes=no \
                -o AuthorizedKeysFile={self.folder}/key.pub -o PidFile=/run/sshd.pid > /dev/null
            for try in $(seq 500); do test -e /run/sshd.pid && break; sleep 0.01; done""",
        )
