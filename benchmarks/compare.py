"""`make bench`: this node with default settings and the official server, side by side, one core each.

make bench ARGS="direct fanout --runs 1"
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.process import NodeProcess

LOADGEN = Path(__file__).parent / "loadgen"
SERVER_CORE, GENERATOR_CORE = ("taskset", "-c", "0"), ("taskset", "-c", "1")

# Name: the generator's arguments for this node, those for the official server, and the figure compared.
SCENARIOS = {
    "direct": ("direct", None, "deliveredPerSec"),
    "window-1": ("direct --window 1", None, "deliveredPerSec"),
    "observed": ("direct-observed", None, "deliveredPerSec"),
    "fanout": ("fanout", None, "deliveredPerSec"),
    "pingpong": ("pingpong", None, "deliveredPerSec"),
    "large": ("large", None, "deliveredPerSec"),
    "guaranteed": ("direct --guaranteed", "direct", "deliveredPerSec"),
    "connect": ("idle --warmup 0 --duration 0.5", None, "connectsPerSec"),
}


@contextmanager
def our_node():
    with tempfile.TemporaryDirectory() as scratch, NodeProcess(Path(scratch, "data"), prefix=SERVER_CORE) as node:
        yield ["--url", node.url, "--pid", str(node.process.pid), "--token", node.agent_token]
        sys.stderr.write(node.log.read_text())


@contextmanager
def official_server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*SERVER_CORE, "node", "reference-server.mjs", "--port", str(port)]
    with subprocess.Popen(command, cwd=LOADGEN, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            yield ["--url", f"ws://127.0.0.1:{port}/map", "--pid", str(server.pid)]
        finally:
            server.kill()


def measure(server, arguments):
    with server() as target:
        command = [*GENERATOR_CORE, "node", "loadgen.mjs", *target, "--json", "--scenario", *arguments.split()]
        return json.loads(subprocess.run(command, cwd=LOADGEN, stdout=subprocess.PIPE, check=True).stdout)


def compare(name, runs, ours_only):
    ours, theirs, figure = SCENARIOS[name]
    mine, official = [], []
    for _ in range(runs):
        mine.append(measure(our_node, ours))
        official.append(mine[-1] if ours_only else measure(official_server, theirs or ours))

    def median(reports, key=figure):
        return statistics.median(report[key] for report in reports)

    cpu = "serverCpuUsPerConnect" if name == "connect" else "serverCpuUsPerMessage"
    print(
        f"{name:<12}{median(mine):>10,.0f}{median(official):>10,.0f}{median(mine) / median(official):>7.1f}x"
        f"{median(mine, cpu):>10.1f}{median(official, cpu):>10.1f}",
        flush=True,
    )


def memory():
    for label, server in (("mapnode", our_node), ("official", official_server)):
        timeline = measure(server, "direct-observed --duration 60")["timeline"]
        print(f"{label:<10}MiB every 5 s of direct-observed:", *(round(step["serverRssMib"]) for step in timeline))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*SCENARIOS, "memory"], help=", ".join([*SCENARIOS, "memory"]))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--ours-only", action="store_true", help="for tuning: skip the official server")
    options = parser.parse_args()
    print(f"{'a second':<12}{'mapnode':>10}{'official':>10}{'ratio':>8}{'CPU µs':>10}{'official':>10}")
    for name in options.names:
        memory() if name == "memory" else compare(name, options.runs, options.ours_only)


if __name__ == "__main__":
    main()
