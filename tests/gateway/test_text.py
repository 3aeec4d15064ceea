"""Every kind of file that a user hands over is UTF-8 with no Markdown fence, or is refused."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gateway.errors import OperatorError
from gateway.text import decode_text

BODY = '{"model": "gpt-5", "messages": [{"role": "user", "content": "Hi"}]}\n'
FILES = {
    "check --config FILE": "timezone: UTC\n",
    "policy test FILE": "rules: [{name: all, deny: Closed}]\n",
    "lint FILE": BODY,
    "estimate FILE": BODY,
    "eval FILE one two": '{"prompt": "Hi", "exact": "Hello"}\n',
    "reconcile FILE": "usage_date_utc,model,cost_usd\n2026-03-02,gpt-5,1\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf_8_is_read_with_or_without_a_byte_order_mark(encoding):
    assert decode_text("Où?\n".encode(encoding)) == "Où?\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Hi\n".encode("utf-16"), "it has NULs, as UTF-16"),
        ("Hi\n".encode("utf-16-le"), "it has NULs, as UTF-16"),
        ("Hi\n".encode("utf-16-be"), "it has NULs, as UTF-16"),
        ("Hi\nOù?".encode("cp1252"), "at line 2"),
        (b"\xef\xbb\xbfHi\n\xe9", "at line 2"),
    ],
)
def test_another_encoding_is_refused_with_the_fix(content, cause):
    with pytest.raises(OperatorError, match=f"notes is not UTF-8. {cause}.* Save it as UTF-8"):
        decode_text(content, "notes")


@pytest.mark.parametrize(("command", "text"), FILES.items(), ids=FILES)
def test_a_command_names_the_file_and_why_it_is_refused(tallygate, command, text):
    for content, cause in (
        (text.encode("utf-16-le"), "is not UTF-8"),
        (f"```text\n{text}```\n".encode(), "Markdown fence"),
    ):
        Path("FILE").write_bytes(content)
        message = tallygate(*command.split(), status=1).stderr
        assert message.startswith("Error: FILE") and cause in message


def test_a_table_is_printed_as_utf_8_in_an_ascii_locale(tallygate):
    tallygate("team", "create", "Société")
    command = [sys.executable, "-m", "gateway", "team", "list"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "Société" in printed.decode()
