"""`make test-install`: each way of installing works in an empty environment outside the checkout."""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.process import clean_environment

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def environment_with(folder, *requirements):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "-q", "--no-compile", "--disable-pip-version-check", *requirements)
    return folder / "bin"


def main(scratch):
    run(sys.executable, "-m", "build", "--outdir", scratch, ROOT)  # The wheel is built from the sdist.
    sdk = environment_with(scratch / "sdk", f"git+{ROOT.as_uri()}#subdirectory=sdk")
    installed = {line.partition("==")[0] for line in run(sdk / "pip", "freeze").splitlines() if "==" in line}
    assert installed == {"msgspec", "platformdirs", "websockets"}, installed
    for name, source in {"wheel": next(scratch.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}.items():
        server = environment_with(scratch / name, source, ROOT / "examples/notes_extension")
        options = {"cwd": scratch, "env": clean_environment(MAPNODE_DATA=str(scratch / f"{name}-data"))}
        with subprocess.Popen([server / "mapnode", "serve", "--port", "0"], stdout=subprocess.PIPE, **options) as node:
            try:
                node.stdout.readline()
                assert run(sdk / "python", ROOT / "examples/hello.py", **options) == "ada says: patch 42 looks good\n"
                assert run(server / "mapnode", "call", "x-notes/read", "--json", **options) == '{"notes":[]}\n'
            finally:
                node.terminate()
        print(f"{name}: serves, with a third party's extension, to an SDK installed alone")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
