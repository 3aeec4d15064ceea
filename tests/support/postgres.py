"""A throwaway PostgreSQL server, from the installed binaries."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg

from gateway.config.settings import Settings
from gateway.storage.database import Database
from gateway.storage.schema import upgrade


def find_binaries():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = debian[-1] if debian else shutil.which("initdb")
    return initdb and Path(initdb).resolve().parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, binaries, port=None, copy_of=None):
        """A copy is a standby that has what its primary has now, and gets nothing later."""
        self._binaries = binaries
        self._copy_of = copy_of
        self._template = None
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        self.port = port or free_port()

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="tallygate-pg-"))
        if self._user:
            shutil.chown(self._folder, self._user)
        if self._copy_of:
            source = f"postgresql://tallygate@127.0.0.1:{self._copy_of.port}"
            self._run(
                "pg_basebackup", "-D", "data", "-d", source, "-c", "fast", "-X", "fetch", "-N"
            )
            (self._folder / "data/standby.signal").touch()
        else:
            self._run("initdb", "-D", "data", "-U", "tallygate", "-A", "trust", "-E", "UTF8", "-N")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop("immediate")
        shutil.rmtree(self._folder)

    @property
    def pids(self):
        """Of the processes that it has started. Linux only."""
        pid = (self._folder / "data/postmaster.pid").read_text().split()[0]
        return [*map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]

    def signal(self, number):
        """To all of its processes. SIGSTOP makes it as silent as a machine that has vanished."""
        os.kill(int((self._folder / "data/postmaster.pid").read_text().split()[0]), number)
        for pid in self.pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def promote(self):
        self._run("pg_ctl", "promote", "-D", "data", "-w")

    def configure(self, **settings):
        with (self._folder / "data/postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        self._run("pg_ctl", "reload", "-D", "data")

    def use_tls(self, certificate, key):
        for file in (certificate, key):
            copy = Path(shutil.copy(file, self._folder / "data"))
            copy.chmod(0o600)
            if self._user:
                shutil.chown(copy, self._user)
        self.configure(ssl="on", ssl_cert_file=certificate.name, ssl_key_file=key.name)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self._folder} -c fsync=off -c wal_keep_size=64"
        self._run("pg_ctl", "start", "-D", "data", "-w", "-l", "log", "-o", options)

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "-D", "data", "-w", "-m", mode)

    async def new_database(self, template="template1"):
        name, address = f"test_{uuid.uuid4().hex}", f"postgres://tallygate@127.0.0.1:{self.port}"
        connection = await asyncpg.connect(f"{address}/postgres")
        await connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        await connection.close()
        return f"{address}/{name}?sslmode=disable"

    async def migrated_database(self):
        """It is a copy of the first, since migrating takes longer than most tests."""
        if self._template is None:
            database = Database(Settings(database_url=(url := await self.new_database())))
            await upgrade(database)
            await database.close()
            self._template = urlsplit(url).path[1:]
        return await self.new_database(self._template)

    def _run(self, program, *arguments):
        subprocess.run(
            [self._binaries / program, *arguments],
            cwd=self._folder,
            user=self._user,
            env={"LC_ALL": "C"},
            check=True,
            capture_output=True,
        )


class Pair:
    """Two ports, of which one has the primary. A standby can be started on the other."""

    def __init__(self, binaries):
        self._binaries = binaries
        self.primary = Server(binaries)
        self._ports = [free_port(), self.primary.port]
        hosts = ",".join(f"127.0.0.1:{port}" for port in self._ports)
        self.url = f"postgresql://tallygate@{hosts}/postgres"

    def __enter__(self):
        self._servers = [self.primary.__enter__()]
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.signal(signal.SIGCONT)
            server.__exit__()

    def start_standby(self):
        """What the primary commits from now on is lost in the failover."""
        for old in self._servers[:-1]:
            old.signal(signal.SIGCONT)
            old.__exit__()
        [port] = set(self._ports) - {self.primary.port}
        self._servers = [self.primary, Server(self._binaries, port, self.primary).__enter__()]

    def fail_over(self):
        """The primary vanishes, without closing a connection."""
        self.primary.signal(signal.SIGSTOP)
        self.primary = self._servers[-1]
        self.primary.promote()
