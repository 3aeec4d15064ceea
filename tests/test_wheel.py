"""The built wheel holds the project and nothing else, and works away from the checkout."""

import json
import re
import subprocess
import sys
import sysconfig
import time
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("gateway", "local_engine", "migrations", "policies")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, check=True, capture_output=True)  # By way of the source archive.
    return next(folder.glob("*.whl"))


def test_it_holds_the_projects_own_files_and_no_others(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    own = [path for name in PACKAGES for path in (ROOT / name).rglob("*")]
    expected = {
        str(path.relative_to(ROOT))
        for path in own
        if path.suffix in (".py", ".lua", ".yaml", ".html", ".css", ".svg", ".txt")
    }
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def test_a_first_start_prints_a_request_that_works(wheel, model_folder, tmp_path):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    install = [sys.executable, "-m", "pip", "--python", venv / "bin/python", "install"]
    subprocess.run([*install, "--quiet", "--no-index", "--no-deps", wheel], check=True)
    # The dependencies are borrowed. A path file does not bring in the checkout's editable install.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    Path("local_engine").mkdir()  # A stranger's folder of the same name does no harm.
    Path("local_engine/__init__.py").write_text("raise SystemExit(9)")

    def serve_until_listening():
        with Path("log").open("w") as log:
            command = [venv / "bin/tallygate", "serve", "--port", "0"]
            process = subprocess.Popen(command, stdout=log, stderr=log)
        while "Listening on" not in (said := Path("log").read_text()):
            assert process.poll() is None, said
            time.sleep(0.05)
        return process, said

    process, said = serve_until_listening()
    try:
        request = re.search(r"curl .*?}'", said, re.DOTALL)[0]
        reply = json.loads(subprocess.run(["sh", "-c", request], capture_output=True).stdout)
    finally:
        process.terminate()
    assert process.wait() == 0
    assert "Paris" in reply["choices"][0]["message"]["content"]
    report = subprocess.run([venv / "bin/tallygate", "report"], capture_output=True, text=True)
    assert re.search(rf"default +1 +{reply['usage']['prompt_tokens']} ", report.stdout)

    process, said = serve_until_listening()
    process.terminate()
    assert (process.wait(), "tg-" in said) == (0, False)
