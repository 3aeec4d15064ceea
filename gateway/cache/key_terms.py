"""Finds the key terms of a question: those that an embedding cannot be trusted to tell apart.

A name need not have a capital, so every word is taken for one unless it is an everyday word.
"""

import re
import unicodedata
from importlib.resources import files

_LINES = files(__package__).joinpath("everyday.txt").read_text().splitlines()
_EVERYDAY = frozenset(word for line in _LINES if line[:1] != "#" for word in line.split())
_TOKEN = re.compile(r"[.,]?\d[\w.,:]*\w!?|[.,]?\d!?|\w+|[^\w\s]")
_QUOTED = re.compile(r""""[^"]*"|`[^`]*`|(?<!\w)'[^']+'(?!\w)""")
_ENDS = frozenset(".?!")
_PUNCTUATION = _ENDS | {",", ";"}
_SPELT_OUT = [
    (re.compile(pattern, re.IGNORECASE), words)
    for pattern, words in (
        (r"\bcan(?:'t|not)\b", "can not"),
        (r"\bwon't\b", "will not"),
        (r"n't\b", " not"),
        (r"\b(what|how|where|who|when|that|it|there)'s\b", r"\1 is"),
        (r"(?<=\w)'(?:m|re|ve|d)\b", ""),
    )
]
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def key_terms(question: str) -> list[str]:
    """Lists, in order, the quotations, numbers, signs, negations, names and uncommon words."""
    text = unicodedata.normalize("NFC", question).translate(_STRAIGHT)
    found = _QUOTED.findall(text)
    for pattern, words in _SPELT_OUT:
        text = pattern.sub(words, text)
    begins = True
    for token in _TOKEN.findall(text):
        word = token.lower()
        # Such as IT, or Word in the middle of a sentence.
        is_a_name = token != "I" and token not in (word, word.capitalize() if begins else word)
        if token not in _PUNCTUATION and (is_a_name or word not in _EVERYDAY):
            found.append(token if token[1:] != word[1:] else word)
        begins = token in _ENDS
    return found
