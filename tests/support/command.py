"""Runs `tallygate` as a user does: in a process of its own."""

import json
import subprocess
import sys


class Command:
    def __call__(self, *arguments, status=0):
        done = subprocess.run(
            [sys.executable, "-m", "gateway", *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self(*arguments, "--format", "json").stdout)
