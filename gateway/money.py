"""Money is whole nano-dollars inside the gateway and a decimal string outside. Never a float."""

from collections.abc import Sequence
from decimal import Decimal

NANOS_PER_USD = 10**9
NANOS_PER_CENT = 10**7


class Usd(int):
    """Nano-dollars in a result, which JSON gets as a decimal string of dollars."""


def usd(nanos: int) -> str:
    """The exact amount, with no exponent and no trailing zero: `0.01675`."""
    if nanos < 0:
        return f"-{usd(-nanos)}"
    digits = str(nanos).zfill(10)
    return f"{digits[:-9]}.{digits[-9:]}".rstrip("0").rstrip(".")


def to_nanos(dollars: Decimal) -> int:
    return round(dollars * NANOS_PER_USD)


def in_cents(amounts: Sequence[int], total: int | None = None) -> list[Usd]:
    """Rounds each amount to a cent, so that they add up to `total`, or to their sum rounded.

    Those with the largest remainders are the ones rounded up.
    """
    exact = sum(amounts) if total is None else total
    cents = (abs(exact) + NANOS_PER_CENT // 2) // NANOS_PER_CENT * (1 if exact >= 0 else -1)
    spare = cents - sum(amount // NANOS_PER_CENT for amount in amounts)
    up = set(sorted(range(len(amounts)), key=lambda n: -(amounts[n] % NANOS_PER_CENT))[:spare])
    return [Usd((a // NANOS_PER_CENT + (n in up)) * NANOS_PER_CENT) for n, a in enumerate(amounts)]


def for_people(nanos: int) -> str:
    """Cents, or up to six places for an amount under a dollar, where cents would hide it."""
    if nanos < 0:
        return f"-{for_people(-nanos)}"
    dollars = Decimal(nanos) / NANOS_PER_USD
    if dollars >= 1:
        return f"${dollars:,.2f}"
    if 0 < nanos < 1000:
        return "<$0.000001"
    cents, finer = (text := f"{dollars:.6f}")[:-4], text[-4:]
    return f"${cents}{finer.rstrip('0')}"
