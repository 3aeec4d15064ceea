"""`tallygate tokens`."""

from pathlib import Path

import tiktoken
from tokenizers import Tokenizer

from tests.support.engine import PROSE

ODD = "Zürich 😀 日本語 <|endoftext|>\x1b[31m\r\n  [bold]12345"


def test_counts_are_the_tokenizers_own_or_marked_as_estimates(
    tallygate, vocabularies, model_folder
):
    text = (PROSE + ODD) * (100_000 // len(PROSE) + 1)
    Path("long.txt").write_bytes(text.encode("utf-8-sig"))
    models = "-m", "gpt-5-mini,gpt-4", "-m", "local", "-m", "claude-sonnet-4-6"
    counts = tallygate.json("tokens", "long.txt", *models, "--show")["counts"]
    encodings = map(tiktoken.get_encoding, ("o200k_base", "cl100k_base"))
    expected = [len(encoding.encode_ordinary(text)) for encoding in encodings]
    local = Tokenizer.from_str((model_folder / "tokenizer.json").read_text()).compile()
    expected.append(len(local.encode(text, add_special_tokens=False).ids))
    assert [each["tokens"] for each in counts if each["exact"]] == expected
    assert (counts[3]["exact"], 1 < counts[3]["tokens"] / expected[0] < 1.5) == (False, True)
    assert all("".join(each["pieces"]) == text for each in counts)
    assert counts[0]["characters_per_token"] == round(len(text) / expected[0], 2)


def test_boundaries_are_bars_or_colours_and_text_stays_text(tallygate, vocabularies, monkeypatch):
    shown = tallygate("tokens", ODD, "-m", "gpt-5", "--show").stdout
    assert "bold│]│123│45" in shown and "␛" in shown and "\x1b" not in shown
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)
    shown = tallygate("tokens", "Hello there", "-m", "gpt-5", "--show").stdout
    assert "m there\x1b[0m" in shown and "│" not in shown


def test_without_a_vocabulary_it_is_an_estimate(tallygate, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "empty")
    done = tallygate("tokens", "Hello", "", "-m", "gpt-5")
    assert done.stdout.count("estimated") == 2 and "TIKTOKEN_CACHE_DIR" in done.stderr


def test_a_file_that_is_missing_or_binary_is_not_counted(tallygate):
    Path("picture").write_bytes(b"\x89PNG")
    assert "No such file" in tallygate("tokens", "notes.txt", "-m", "gpt-5", status=1).stderr
    assert "not UTF-8" in tallygate("tokens", "picture", "-m", "gpt-5", status=1).stderr
