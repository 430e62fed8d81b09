"""Two nodes on one PostgreSQL, with senders on one and recipients on the other, beside the official server.

Nothing is pinned: the nodes, the database and the generator share the machine.
"""

import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks.compare import measure, official_server
from tests.support.database import Postgres, new_schema
from tests.support.process import NodeProcess


def busy_micros():
    """CPU time of the whole machine."""
    user, nice, system, _idle, _waiting, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + sum(interrupts)) * 1e6 / os.sysconf("SC_CLK_TCK")


def main():
    spent = []

    @contextmanager
    def two_nodes():
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            flags = ("--database", new_schema(postgres.url))
            one, other = [stack.enter_context(NodeProcess(Path(scratch, name), *flags)) for name in "ab"]
            before = busy_micros()
            yield ["--url", one.url, "--receiver-url", other.url, "--token", one.agent_token]
            spent.append(busy_micros() - before)

    with Postgres() as postgres:
        direct = [measure(two_nodes, "direct") for _ in range(3)]
        cpu = median(micros / report["verifiedSends"] for micros, report in zip(spent, direct, strict=True))
        latency = median(measure(two_nodes, "pingpong")["p50Ms"] for _ in range(3))
    rate = median(report["deliveredPerSec"] for report in direct)
    official = median(measure(official_server, "direct")["deliveredPerSec"] for _ in range(3))
    print(f"across two nodes: {rate:,.0f} a second ({rate / official:.1f}x the official server's {official:,.0f})")
    print(f"{cpu:.0f} µs of the whole machine's CPU a message; unloaded median latency {latency:.1f} ms")


if __name__ == "__main__":
    main()
