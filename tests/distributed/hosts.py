"""Ray hosts on one machine, each with its own network interface, disk and processes.

They are joined by a bridge in a network namespace that has no route to anywhere else.
"""

import secrets
import sys
from pathlib import Path

import pytest

from tests.distributed.running import RAY, Command, descendants, eventually, plain_environment

HEAD, *WORKERS = "10.77.0.2", "10.77.0.3", "10.77.0.4"
BUCKET = f"s3://ours/sweep?region=us-east-1&scheme=http&endpoint_override={HEAD}:9000"
_ALONE = ("--mount", "--pid", "--fork", "--kill-child", "--mount-proc")
_SWITCH = """
mount -t tmpfs none /run
ip link set lo up
ip link add switch type bridge
ip address add 10.77.0.1/24 dev switch
ip link set switch up
for host in 2 3 4; do
    ip netns add 10.77.0.$host
    ip link add cable$host type veth peer name eth0 netns 10.77.0.$host
    ip link set cable$host master switch up
    ip -n 10.77.0.$host address add 10.77.0.$host/24 dev eth0
    ip -n 10.77.0.$host link set eth0 up
    ip -n 10.77.0.$host link set lo up
done
echo ready
read -r end
"""
# With a launcher's config in its home, Ray asks no cloud's metadata address where it is.
_DISK = """
for folder in /run /dev/shm "$0"; do mount -t tmpfs none "$folder"; done
export HOME=/run/home TMPDIR=/run/tmp RAY_TMPDIR=/run/tmp
mkdir $HOME $TMPDIR
cd $HOME
echo '{}' > ray_bootstrap_config.yaml
"""
_START = '"$@" start --block --disable-usage-stats --object-store-memory=200000000'
_HEAD = f"""
python -m moto.server --host {HEAD} --port 9000 2> s3.log &
{_START} --head --num-cpus=0 --node-ip-address={HEAD} --dashboard-host={HEAD}
"""
# As a service would, it starts Ray again when the head has given it up.
_WORKER = f"""
while true; do
    {_START} --num-cpus=1 --node-ip-address={{host}} --address={HEAD}:6379 || true
done
"""


class Hosts:
    """A head with an S3 server, two workers, and the user's machine, which alone sees `folder`."""

    def __init__(self, folder, **variables):
        self._folder, self._running = folder, {}
        ours = ("AWS_", "XDG_", "RAYDIALOG_")
        kept = {k: v for k, v in plain_environment(folder).items() if not k.startswith(ours)}
        self._environment = kept | {
            **variables,
            "PATH": f"{Path(sys.executable).parent}:{kept['PATH']}:/usr/sbin",
            "no_proxy": "*",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
        }
        private = ("unshare", "--map-root-user", "--net", *_ALONE)
        self._switch = Command((*private, "sh", "-ec", _SWITCH), folder, self._environment)
        eventually(lambda: self._switch.printed or self._switch.process.poll() is not None)
        if not self._switch.printed:
            pytest.skip(f"this needs iproute2 and users' namespaces: {self._switch.output}")

    def run(self, *arguments):
        """Start a command on the user's machine."""
        (inside,) = self._switch.process.children()
        spaces = ("--user", "--preserve-credentials", "--net", "--mount", "--pid")
        enter = ("nsenter", f"--target={inside.pid}", *spaces, f"--wd={self._folder}")
        return Command((*enter, *arguments), self._folder, self._environment)

    def boot(self, host):
        script = _DISK + (_HEAD if host == HEAD else _WORKER.format(host=host))
        alone = ("ip", "netns", "exec", host, "unshare", *_ALONE)
        self._running[host] = started = self.run(*alone, "sh", "-ec", script, self._folder, *RAY)
        return started

    def host_of(self, title):
        """The host that runs a process with this in its command line."""
        (host,) = (h for h, ran in self._running.items() if descendants(ran.process.pid, title))
        return host

    def kill(self, host):
        (first,) = self._running.pop(host).process.children()
        first.kill()

    def link(self, host, state):
        self.run("ip", "link", "set", f"cable{host[-1]}", state).finish()

    def close(self):
        """All the processes of a namespace end with its first."""
        self._switch.process.communicate()
