"""examples/hello.mjs runs against a real node."""

import subprocess
import tempfile
from pathlib import Path

from tests.support.process import NodeProcess, clean_environment

HERE = Path(__file__).parent

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, NodeProcess(Path(scratch, "data")) as node:
        # Given on standard input, so that its imports are found in this folder.
        printed = subprocess.check_output(
            ["node", "--input-type=module"],
            input=(HERE.parents[1] / "examples/hello.mjs").read_text(),
            cwd=HERE,
            env=clean_environment(MAP_URL=node.url, MAP_TOKEN=node.agent_token),
            text=True,
            timeout=60,
        )
    assert printed == "hello to you too\n", printed
    print("PASS examples/hello.mjs")
