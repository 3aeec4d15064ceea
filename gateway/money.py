"""Money is whole nano-dollars inside the gateway and a decimal string outside. Never a float."""

from decimal import Decimal

NANOS_PER_USD = 10**9


def usd(nanos: int) -> str:
    """The exact amount, with no exponent and no trailing zero: `0.01675`."""
    whole, fraction = divmod(abs(nanos), NANOS_PER_USD)
    return f"{'-' if nanos < 0 else ''}{whole}.{fraction:09d}".rstrip("0").rstrip(".")


def to_nanos(dollars: Decimal) -> int:
    return round(dollars * NANOS_PER_USD)


def for_people(nanos: int) -> str:
    """Cents, or up to six places for an amount under a dollar, where cents would hide it."""
    dollars = Decimal(nanos) / NANOS_PER_USD
    if abs(dollars) >= 1:
        return f"${dollars:,.2f}"
    if 0 < nanos < 1000:
        return "<$0.000001"
    cents, finer = (text := f"{dollars:.6f}")[:-4], text[-4:]
    return f"${cents}{finer.rstrip('0')}"
