"""`make test-install`: each way of installing works in an empty environment outside the checkout."""

import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.process import clean_environment

ROOT = Path(__file__).parents[1]
VERSIONS = ("3.11", "3.13")
DEMOS = {
    "team.py": "Most common: [('the', 8)",
    "federation.py": "outage, number 3",
    "council.py": "Its design is accepted",
}


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, timeout=900, **options
    )
    return done.stdout


def python(version):
    """The one on PATH if it runs, which a version manager's stub may not; else conda-forge's."""
    ours = ROOT / f".cache/python{version}"
    for program in filter(None, (sys.executable, shutil.which(f"python{version}"), shutil.which(ours / "bin/python"))):
        if subprocess.run([program, "-V"], capture_output=True, text=True).stdout.startswith(f"Python {version}."):
            return program
    if shutil.which("micromamba") is None:
        sys.exit(f"This needs python{version} on PATH, or micromamba to install it.")
    run("micromamba", "create", "-q", "-y", "-p", ours, "-c", "conda-forge", f"python={version}")
    return ours / "bin/python"


def environment_with(folder, interpreter, *requirements):
    run(interpreter, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "-q", "--no-compile", "--disable-pip-version-check", *requirements)
    return folder / "bin"


def check_serving(server, sdk, options):
    with subprocess.Popen([server / "mapnode", "serve", "--port", "0"], stdout=subprocess.PIPE, **options) as node:
        try:
            node.stdout.readline()
            assert run(sdk / "python", "hello.py", **options) == "ada says: patch 42 looks good\n"
            assert run(server / "mapnode", "call", "x-notes/read", "--json", **options) == '{"notes":[]}\n'
        finally:
            node.terminate()


def main(scratch):
    run(sys.executable, "-m", "build", "--outdir", scratch, ROOT)  # The wheel is built from the sdist.
    examples = shutil.copytree(ROOT / "examples", scratch / "examples")
    environment = clean_environment(MAPNODE_DATA=str(scratch / "data"), MAPNODE_MEMORY_EMBEDDER_KIND="none")
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        environment.pop(name, None)
    options = {"cwd": examples, "env": environment}
    wheel, git, notes = next(scratch.glob("*.whl")), f"git+{ROOT.as_uri()}", examples / "notes_extension"

    with ThreadPoolExecutor() as pool:
        installs = [
            pool.submit(environment_with, scratch / "sdk", sys.executable, f"{git}#subdirectory=sdk"),
            pool.submit(environment_with, scratch / "git", sys.executable, git, notes),
            *(pool.submit(environment_with, scratch / version, python(version), wheel) for version in VERSIONS),
        ]
    sdk, from_git, *from_wheel = (install.result() for install in installs)

    installed = {line.partition("==")[0] for line in run(sdk / "pip", "freeze").splitlines() if "==" in line}
    assert installed == {"msgspec", "platformdirs", "websockets"}, installed
    check_serving(from_git, sdk, options)
    print("git: serves, with a third party's extension, to an SDK installed alone", flush=True)
    for version, server in zip(VERSIONS, from_wheel, strict=True):
        for demo, expected in DEMOS.items():
            assert expected in (printed := run(server / "python", demo, **options)), printed
        run(server / "pip", "install", "-q", "--disable-pip-version-check", notes)
        check_serving(server, sdk, options)
        print(f"wheel on Python {version}: runs the three demos, and serves likewise", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
