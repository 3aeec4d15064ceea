"""A throwaway PostgreSQL server, from the installed binaries."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import asyncpg


def find_binaries():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, binaries):
        self._binaries = binaries
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        self.port = free_port()

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="tallygate-pg-"))
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "-D", "data", "-U", "tallygate", "-A", "trust", "-E", "UTF8", "-N")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    @property
    def pids(self):
        """Of the processes that it has started. Linux only."""
        pid = (self._folder / "data/postmaster.pid").read_text().split()[0]
        return [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self._folder} -c fsync=off"
        self._run("pg_ctl", "start", "-D", "data", "-w", "-l", "log", "-o", options)

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "-D", "data", "-w", "-m", mode)

    async def new_database(self):
        name, address = f"test_{uuid.uuid4().hex}", f"postgres://tallygate@127.0.0.1:{self.port}"
        connection = await asyncpg.connect(f"{address}/postgres")
        await connection.execute(f"CREATE DATABASE {name}")
        await connection.close()
        return f"{address}/{name}?sslmode=disable"

    def _run(self, program, *arguments):
        subprocess.run(
            [self._binaries / program, *arguments],
            cwd=self._folder,
            user=self._user,
            env={"LC_ALL": "C"},
            check=True,
            capture_output=True,
        )
