"""mem0 on the same data, in an environment of its own: a plain install, `infer=False`, our model, no telemetry."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.memory.conversations import Conversation
from benchmarks.memory.quality import Speed, report

_VERSION = "2.2.1"
_ROOT = Path(__file__).parents[2]
_ENVIRONMENT = Path(sys.prefix, f"mem0-{_VERSION}")


def measure(conversations: list[Conversation]) -> Speed:
    python, ready = _ENVIRONMENT / "bin" / "python", _ENVIRONMENT / "ready"
    if not ready.exists():
        print(f"Installing mem0 into {_ENVIRONMENT} ...", file=sys.stderr)
        venv.create(_ENVIRONMENT, with_pip=True)
        install = ["install", "-qq", "--disable-pip-version-check", f"mem0ai=={_VERSION}", "-e", str(_ROOT)]
        subprocess.run([python, "-m", "pip", *install], check=True)
        ready.touch()
    work = [(each.turns, [question.text for question in each.questions]) for each in conversations]
    with TemporaryDirectory() as scratch:
        done = subprocess.run(
            [python, Path(__file__).with_name("mem0_worker.py"), scratch],
            input=json.dumps(work).encode(),
            stdout=subprocess.PIPE,
            env=os.environ | {"MEM0_TELEMETRY": "False", "MEM0_DIR": scratch},
            check=True,
        )
    return report(f"mem0 {_VERSION}", conversations, **json.loads(done.stdout))
