"""`python -m tests.interop.federation`: Node's crypto and the official client against two paired nodes."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.federation import pair_processes
from tests.support.process import NodeProcess, mapnode

HERE = Path(__file__).parent
# `official` is the official GatewayConnection, which cannot sign. `signer` signs with the documented test key.
SETTINGS = """
[federation]
exposure.agents.expose = "all"
peers = [
    {system_id = "official", require_signature = false},
    {system_id = "signer", public_key = "A6EHv_POEL4dcN0Y50vAmWfk1jCbpQ1fHdyGZBJVMbg"},
]
"""


def main():
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "alpha").mkdir()
        Path(scratch, "alpha", "mapnode.toml").write_text(SETTINGS)
        with (
            NodeProcess(Path(scratch, "alpha"), "--system-id", "alpha") as alpha,
            NodeProcess(Path(scratch, "beta"), "--system-id", "beta") as beta,
        ):
            pair_processes(alpha, beta)
            given = {node.folder.name: {"url": node.url, "token": node.agent_token} for node in (alpha, beta)}
            for peer in ("official", "signer"):
                token = mapnode("token", "create", peer, "--role", "peer", "--data", alpha.folder).stdout.strip()
                given[peer] = {"url": alpha.url, "token": token}
            done = subprocess.run(["node", "federation.mjs"], cwd=HERE, input=json.dumps(given), text=True, timeout=90)
            sys.stderr.write(alpha.log.read_text())
    return done.returncode


if __name__ == "__main__":
    sys.exit(main())
