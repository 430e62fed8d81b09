"""A node on a temporary folder and a free port, so that the demos leave yours alone."""

import asyncio
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


@asynccontextmanager
async def scratch_node() -> AsyncIterator[str]:
    """Gives its data folder, which is all that `connect(data=...)` needs."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "map_cli", "serve", "--data", folder, "--port", "0"]
        node = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        try:
            assert node.stdout is not None
            print((await node.stdout.readline()).decode().strip())
            yield folder
        finally:
            node.terminate()
            await node.wait()
