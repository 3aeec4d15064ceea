"""Calendar periods in a time zone. They follow from the clock, so nothing is ever reset."""

from datetime import UTC, date, datetime, time, timedelta, tzinfo
from enum import StrEnum
from typing import NamedTuple


class Period(StrEnum):
    DAY = "day"
    WEEK = "week"
    MONTH = "month"
    TOTAL = "total"


class Window(NamedTuple):
    """From `start` up to but not including `end`, both in UTC."""

    start: datetime
    end: datetime


ALL_TIME = Window(datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC))


def days(first: date, last: date, zone: tzinfo) -> Window:
    """The window that holds both days and those between."""
    after = last + timedelta(days=1)
    return Window(*(datetime.combine(day, time(), zone).astimezone(UTC) for day in (first, after)))


def window_at(moment: datetime, period: Period, zone: tzinfo) -> Window:
    today = moment.astimezone(zone).date()
    match period:
        case Period.DAY:
            return days(today, today, zone)
        case Period.WEEK:
            monday = today - timedelta(days=today.weekday())
            return days(monday, monday + timedelta(days=6), zone)
        case Period.MONTH:
            first = today.replace(day=1)
            next_first = (first + timedelta(days=31)).replace(day=1)
            return days(first, next_first - timedelta(days=1), zone)
        case Period.TOTAL:
            return ALL_TIME
