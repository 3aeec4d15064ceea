"""Where compiled code and packed weights are kept between starts. All of it can be deleted."""

import atexit
import os
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

import platformdirs


@cache
def cache_folder() -> Path:
    named = os.environ.get("TALLYGATE_CACHE_DIR")
    folder = Path(named).expanduser() if named else platformdirs.user_cache_path("tallygate")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        sys.stderr.write(
            f"Cannot write to {folder} ({error.strerror}), so each start of a local model will be "
            "slow. Set TALLYGATE_CACHE_DIR to a folder that can be written.\n"
        )
        folder = Path(tempfile.mkdtemp(prefix="tallygate-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
