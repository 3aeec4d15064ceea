"""A labelled sequence of requests, and how a scenario becomes one."""

from dataclasses import dataclass

from tests.lint_corpus.client import Client


@dataclass(frozen=True)
class Case:
    """`rule` and `path` are None when the case is clean. An empty `path` accepts any."""

    name: str
    dialect: str
    lines: list
    rule: str | None
    path: str | None


def scenario(rule, **models):
    """Label a function of a Client, and name the model that it calls in each dialect.

    It returns its lines and the path of the first break, or just its lines if `rule` is None.
    """

    def label(build):
        build.label = rule, models
        return build

    return label


def cases_in(*modules):
    builds = [each for module in modules for each in vars(module).values()]
    return [case for build in builds if hasattr(build, "label") for case in _cases(build)]


def _cases(build):
    rule, models = build.label
    for dialect, model in models.items():
        name = f"{build.__name__.replace('_', '-')}-{dialect}"
        built = build(Client(dialect, model, seed=name))
        lines, path = built if rule else (built, None)
        yield Case(name, dialect, lines, rule, path)
