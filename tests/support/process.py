"""A node as a real process, for tests, the interop run, chaos runs and benchmarks. Needs no test dependency."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.database import database_for

MAPNODE = [sys.executable, "-m", "map_cli"]


def clean_environment(**more):
    """Without the developer's own node in it."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("MAP_", "MAPNODE_")) or "_TEST_" in k}
    return kept | more


def mapnode(*arguments, check=True, env=None, **options):
    """Run a command to its end."""
    command = [*MAPNODE, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=60, env=clean_environment(**env or {}), **options
    )
    assert not check or done.returncode == 0, done.stderr
    return done


class NodeProcess:
    """`with NodeProcess(folder) as node`. It keeps its port across restarts."""

    def __init__(self, folder, *flags, env=None, prefix=(), **popen_options):
        self.folder = Path(folder)
        self.log = self.folder.with_name(self.folder.name + ".log")
        self.port = 0
        self._command = [*prefix, *MAPNODE, "serve", "--data", str(folder), *map(str, flags)]
        self._options = {"env": clean_environment(**env or {}), **popen_options}

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        with self.log.open("a") as log:
            database = None if "--database" in self._command else database_for(self.folder)
            command = [*self._command, "--port", str(self.port), *(["--database", database] if database else [])]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, **self._options)
        if "listening" not in self.process.stdout.readline():
            self.process.wait()
            raise RuntimeError(f"the node did not start: {self.log.read_text()}")
        self.url = json.loads((self.folder / "running.json").read_text())["url"]
        self.port = int(self.url.rpartition(":")[2].partition("/")[0])
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        try:
            return self.process.wait(20)
        finally:
            self.process.kill()
            self.process.stdout.close()

    def kill(self):
        self.stop(signal.SIGKILL)

    @property
    def agent_token(self):
        return (self.folder / "agent.token").read_text().strip()

    @property
    def admin_token(self):
        return (self.folder / "admin.token").read_text().strip()

    def rss_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmRSS:")[2].split()[0]) / 1024
