"""A node on a temporary folder and a free port, so that the demos leave yours alone."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

MAPNODE = [sys.executable, "-m", "map_cli"]


class Node:
    """A process of its own. Its `folder` is all that `connect(data=...)` needs."""

    def __init__(self, folder: str, name: str) -> None:
        self.folder, self.name, self.port = folder, name, 0

    def start(self) -> None:
        flags = ["--data", self.folder, "--system-id", self.name, "--port", str(self.port), "--log-level", "error"]
        environment = os.environ | {"MAPNODE_MEMORY_EMBEDDER_KIND": "none"}  # So that a demo downloads no model.
        self.process = subprocess.Popen([*MAPNODE, "serve", *flags], stdout=subprocess.PIPE, text=True, env=environment)
        assert self.process.stdout is not None
        if not (listening := self.process.stdout.readline()):
            sys.exit("The node did not start.")
        print(listening.strip(), flush=True)
        self.port = urlsplit(listening.split()[-1]).port or 0  # A restart keeps it.


@contextmanager
def scratch_node(name: str = "demo") -> Iterator[Node]:
    with tempfile.TemporaryDirectory() as folder:
        node = Node(folder, name)
        node.start()
        try:
            yield node
        finally:
            node.process.terminate()
            node.process.wait()
