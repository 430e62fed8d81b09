"""`make interop`: the official TypeScript client against a real node, with the SDK's own token."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.process import NodeProcess

HERE = Path(__file__).parent
# The families that the node does not serve yet.
SERVED = r"^(?!.*(tasks are|mail|conversation|trajectory|gateway))"


def main():
    with tempfile.TemporaryDirectory() as scratch, NodeProcess(Path(scratch, "data")) as node:
        check = ["node", "check.mjs", "--url", node.url, "--token", node.agent_token, "--only", SERVED, *sys.argv[1:]]
        status = subprocess.run(check, cwd=HERE).returncode
        sys.stderr.write(node.log.read_text())
    return status


if __name__ == "__main__":
    sys.exit(main())
