"""Several "machines" on this one: a process for each, on the loopback interface or in a network namespace each."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

TUTTI = [sys.executable, "-m", "tutti"]


class NoNamespaces(Exception):
    """This system does not let us make them, or lacks a tool."""


class Loopback:
    interface = "lo"

    def address(self, rank: int) -> str:
        return "127.0.0.1"

    def enter(self, rank: int) -> list[str]:
        """What goes before a command that is to run on that machine."""
        return []


class Namespaces(Loopback, contextlib.ExitStack):
    """Machines on one switch, none of which can reach anything else. It needs no privileges where user namespaces
    are allowed. `rate` limits what each machine sends, in the words of `tc`."""

    interface = "eth0"

    def __init__(self, count: int, rate: str | None = None) -> None:
        contextlib.ExitStack.__init__(self)
        try:
            self.switch = self._hold(["unshare", "--user", "--map-root-user", "--net"])
            self._configure(self.switch, "ip link add name switch type bridge", "ip link set dev switch up")
            self.machines = [self._hold([*self._within(self.switch), "unshare", "--net"]) for _ in range(count)]
            for rank, machine in enumerate(self.machines):
                self._configure(
                    self.switch,
                    f"ip link add name port{rank} type veth peer name eth0 netns {machine}",
                    f"ip link set dev port{rank} master switch up",
                )
                self._configure(
                    machine,
                    f"ip address add {self.address(rank)}/24 dev eth0",
                    "ip link set dev lo up",
                    "ip link set dev eth0 up",
                    *([f"tc qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 50ms"] if rate else []),
                )
        except (OSError, subprocess.CalledProcessError) as error:
            self.close()
            raise NoNamespaces(str(getattr(error, "stderr", None) or error).strip()) from None

    def _hold(self, command: list[str]) -> int:
        """A namespace lasts as long as a process is in it."""
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = self.enter_context(subprocess.Popen([*command, "sh", "-c", "echo; read _"], text=True, **pipes))
        if not holder.stdout.readline():
            raise OSError(holder.stderr.read())
        return holder.pid

    @staticmethod
    def _within(pid: int) -> list[str]:
        return ["nsenter", "--target", str(pid), "--user", "--net", "--preserve-credentials"]

    def _configure(self, pid: int, *commands: str) -> None:
        variables = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
        command = [*self._within(pid), "sh", "-ec", "\n".join(commands)]
        subprocess.run(command, env=variables, check=True, capture_output=True, text=True)

    def address(self, rank: int) -> str:
        return f"192.0.2.{rank + 1}"

    def enter(self, rank: int) -> list[str]:
        return self._within(self.machines[rank])

    def cut(self, rank: int) -> None:
        """Its packets vanish from now on, and nobody is told."""
        self._configure(self.switch, f"ip link set dev port{rank} nomaster")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Cluster(contextlib.ExitStack):
    """Starts `command` on each machine, with the variables that torchrun would set and its own `variables`."""

    def __init__(
        self, command: Sequence[object], variables: Sequence[dict[str, str]], network: Loopback | None = None
    ) -> None:
        super().__init__()
        network = network or Loopback()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        shared = {
            "WORLD_SIZE": str(len(variables)),
            "MASTER_ADDR": network.address(0),
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": network.interface,
            "TUTTI_DEVICES": "1xcpu",
            "TMPDIR": str(self.folder),
        }
        self.processes: list[subprocess.Popen[bytes]] = []
        for rank, own in enumerate(variables):
            with (self.folder / str(rank)).open("wb") as errors:
                process = subprocess.Popen(
                    [*network.enter(rank), *map(str, command)],
                    env=os.environ | shared | {"RANK": str(rank)} | own,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    bufsize=0,
                )
            self.processes.append(self.enter_context(process))
            self.callback(process.kill)

    def errors(self, rank: int) -> str:
        return (self.folder / str(rank)).read_text(errors="replace")

    def all_errors(self) -> str:
        return "".join(f"\n--- rank {rank}\n{self.errors(rank)}" for rank in range(len(self.processes)))

    def line(self, rank: int = 0, seconds: float = 180) -> str:
        """The next that it prints."""
        output = self.processes[rank].stdout
        if not select.select([output], [], [], seconds)[0] or not (line := output.readline()):
            raise RuntimeError(f"rank {rank} has printed nothing more.{self.all_errors()}")
        return line.decode().rstrip("\n")

    def ask(self, request: object, ranks: Sequence[int] = (0,), seconds: float = 180) -> Any:
        """For a command that calls `answer`. Returns what the first of `ranks` answers."""
        for rank in ranks:
            self.processes[rank].stdin.write(json.dumps(request).encode() + b"\n")
        return [json.loads(self.line(rank, seconds)) for rank in ranks][0]  # noqa: RUF015 - each must be read

    def signal(self, rank: int, number: signal.Signals) -> None:
        self.processes[rank].send_signal(number)

    def statuses(self, seconds: float, ranks: Sequence[int] | None = None) -> list[int]:
        """Closes their input, and waits for them to end."""
        deadline = time.monotonic() + seconds
        processes = self.processes if ranks is None else [self.processes[rank] for rank in ranks]
        for process in processes:
            process.stdin.close()
        try:
            return [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
        except subprocess.TimeoutExpired:
            raise RuntimeError(f"a process is still running after {seconds:g} s.{self.all_errors()}") from None


def answer(handle: Callable[[Any], object]) -> None:
    """Serves `Cluster.ask` until the input ends."""
    for line in sys.stdin:
        with contextlib.redirect_stdout(sys.stderr):
            result = handle(json.loads(line))
        print(json.dumps(result), flush=True)
