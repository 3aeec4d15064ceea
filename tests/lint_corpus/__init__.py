"""Model-labelled request sequences: what broke the prompt cache in each, if anything did."""

from tests.lint_corpus import clean, clean_markers, history, markers, settings, tools, volatile
from tests.lint_corpus.case import Case, cases_in

__all__ = ["CASES", "Case"]

CASES = cases_in(volatile, tools, history, settings, markers, clean, clean_markers)
