"""A throwaway Redis server, from the installed binary."""

import signal
import subprocess
import tempfile
import time

import redis

from tests.support.postgres import free_port


class Server:
    def __init__(self):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(
            port=self.port, host="127.0.0.1", decode_responses=True, retry=None
        )

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="tallygate-redis-")
        self.start()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.stop()
        self._folder.cleanup()

    def start(self):
        """It saves only when told to, and loads what it last saved."""
        options = ["--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        self._process = subprocess.Popen(
            ["redis-server", *options], cwd=self._folder.name, stdout=subprocess.DEVNULL
        )
        while True:
            assert self._process.poll() is None, "Redis did not start."
            try:
                return self.client.ping()
            except redis.ConnectionError:
                time.sleep(0.01)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)
