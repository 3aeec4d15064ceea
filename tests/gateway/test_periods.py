from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from gateway.periods import Period, window_at


@pytest.mark.parametrize(
    ("moment", "period", "zone", "start", "end"),
    [
        ("2026-12-27T23:59Z", "week", "UTC", "2026-12-21T00:00Z", "2026-12-28T00:00Z"),
        ("2028-02-29T00:00Z", "month", "UTC", "2028-02-01T00:00Z", "2028-03-01T00:00Z"),
        ("2026-12-31T18:15Z", "month", "Asia/Kathmandu", "2026-12-31T18:15Z", "2027-01-31T18:15Z"),
        ("2026-03-29T12:00Z", "day", "Europe/Berlin", "2026-03-28T23:00Z", "2026-03-29T22:00Z"),
        # This day has no midnight: the clocks go from 23:59 to 01:00.
        ("2026-09-06T12:00Z", "day", "America/Santiago", "2026-09-06T04:00Z", "2026-09-07T03:00Z"),
    ],
)
def test_a_period_runs_from_local_midnight_to_local_midnight(moment, period, zone, start, end):
    window = window_at(datetime.fromisoformat(moment), Period(period), ZoneInfo(zone))
    assert window == (datetime.fromisoformat(start), datetime.fromisoformat(end))
