"""With `MAPNODE_TEST_DATABASE` set, each node under test gets a schema of its own in that PostgreSQL database."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

VARIABLE = "MAPNODE_TEST_DATABASE"
PROGRAMS = Path(__file__).parents[2] / ".cache/postgres"


def new_schema(database):
    """The URL of a new, empty system."""
    import psycopg

    schema = f"test_{secrets.token_hex(8)}"
    with psycopg.connect(database, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
    return f"{database}{'&' if '?' in database else '?'}options={quote(f'-csearch_path={schema},public', safe='')}"


def database_for(folder):
    """The folder's database; None for SQLite. It is noted in the folder, so an emptied folder gets an empty one."""
    if VARIABLE not in os.environ:
        return None
    note = Path(folder, "test-database")
    if not note.exists():
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.touch(mode=0o600)
        note.write_text(new_schema(os.environ[VARIABLE]))
    return note.read_text()


class Postgres:
    """A server of our own on loopback, from conda-forge: `with Postgres() as server`."""

    def __enter__(self):
        if not (PROGRAMS / "share/extension/vector.control").exists():
            install = [
                "micromamba",
                "create",
                "-q",
                "-y",
                "-p",
                PROGRAMS,
                "-c",
                "conda-forge",
                "postgresql",
                "pgvector",
            ]
            subprocess.run(install, check=True, stdout=subprocess.DEVNULL)
        self._folder = Path(tempfile.mkdtemp(prefix="mapnode-postgres-"))
        self._as = {}
        self._bin = PROGRAMS / "bin"
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root, and another user may not be able to reach the checkout.
            self._as = {"user": "nobody"}
            subprocess.run(["cp", "-a", "--link", PROGRAMS, self._folder / "programs"], capture_output=True)
            if not (self._folder / "programs/bin/postgres").exists():
                shutil.copytree(PROGRAMS, self._folder / "programs", symlinks=True, dirs_exist_ok=True)
            self._bin = self._folder / "programs/bin"
            shutil.chown(self._folder, "nobody")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        password = secrets.token_hex(8)
        (self._folder / "password").write_text(password)
        self._run("initdb", "-D", "data", "-U", "mapnode", "-E", "UTF8", "-A", "password", "--pwfile=password", "-N")
        self.url = f"postgresql://mapnode:{password}@127.0.0.1:{self._port}/postgres"
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self._port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c max_connections=300"
        self._run("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def stop(self):
        """As in a crash: the next start has to recover."""
        self._run("pg_ctl", "stop", "-w", "-D", "data", "-m", "immediate")

    def _run(self, program, *arguments):
        subprocess.run(
            [self._bin / program, *arguments], check=True, cwd=self._folder, stdout=subprocess.DEVNULL, **self._as
        )


@contextmanager
def scratch_database(server_url):
    """A database that is dropped afterwards, with pgvector if the server has it."""
    import psycopg

    name = f"mapnode_test_{secrets.token_hex(4)}"
    parts = urlsplit(server_url)
    url = parts._replace(path=f"/{name}").geturl()
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    try:
        with psycopg.connect(url, autocommit=True) as connection, suppress(psycopg.NotSupportedError):
            connection.execute("CREATE EXTENSION vector")
        yield url
    finally:
        with psycopg.connect(server_url, autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def main():
    """Run a command with `MAPNODE_TEST_DATABASE` naming a scratch database, on that server or on one of our own."""
    with ExitStack() as stack:
        server_url = os.environ.get(VARIABLE) or stack.enter_context(Postgres()).url
        url = stack.enter_context(scratch_database(server_url))
        return subprocess.run(sys.argv[1:], env=os.environ | {VARIABLE: url}).returncode


if __name__ == "__main__":
    sys.exit(main())
