"""`make interop`: the official TypeScript client and three published applications against a real node."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.process import NodeProcess

HERE = Path(__file__).parent
CASE_FOLDERS = ["cases", "more-cases", "apps/cases"]
NOTHING_SELECTED = 2


def main():
    with tempfile.TemporaryDirectory() as scratch, NodeProcess(Path(scratch, "data")) as node:
        check = ["node", "check.mjs", "--url", node.url, "--token", node.agent_token]
        statuses = [
            subprocess.run([*check, "--cases", folder, *sys.argv[1:]], cwd=HERE).returncode for folder in CASE_FOLDERS
        ]
        sys.stderr.write(node.log.read_text())
    # `--only` may leave a folder with no case.
    ran = [status for status in statuses if status != NOTHING_SELECTED or len(sys.argv) == 1]
    return int(not ran or any(ran))


if __name__ == "__main__":
    sys.exit(main())
