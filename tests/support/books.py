"""Priced ledger rows at chosen times, for tests of what finance sees."""

from datetime import UTC, datetime, time, timedelta

from msgspec.structs import replace

from gateway.catalog.pricing import Item, price
from gateway.catalog.usage import Tokens
from gateway.ledger.row import Cost, with_cost
from gateway.periods import Month
from tests.support.rows import make_row

THIS_MONTH = Month.of(datetime.now(UTC).date())
# Far enough back to have ended in any time zone, and to be closed.
EARLIER, LATER = THIS_MONTH.plus(-3), THIS_MONTH.plus(-2)


def at(month, day, hour=12):
    return datetime.combine(month.first_day + timedelta(day - 1), time(hour), UTC)


def call(started_at, input=1_000_000, output=0, read=0, rate=1, reasoning=0, **fields):
    """`rate` is dollars for a million tokens in. Output is ten times that, a read a tenth."""
    factors = {"input": 10**9, "cache_read": 10**8, "output": 10**10}
    rates = {} if rate is None else {name: round(rate * n) for name, n in factors.items()}
    tokens = Tokens(input=input, cache_read=read, output=output, reasoning=reasoning)
    bill = price([Item(fields.get("model", "m"), tokens, rates)])
    return replace(with_cost(make_row(started_at=started_at), Cost(tokens, bill)), **fields)


def days_of(month):
    return f"from={month.first_day}&to={month.last_day}"


def options_for(month):
    return "--from", month.first_day, "--to", month.last_day
