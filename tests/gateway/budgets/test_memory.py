"""The in-process store, against a model simple enough to be obviously right."""

from collections import Counter
from datetime import UTC, datetime, timedelta

from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, multiple, rule

from gateway.budgets.budget import Amount, Budget, Unit
from gateway.budgets.memory import Hold, MemoryStore
from gateway.periods import Period

DAILY = Budget("a", Period.DAY, Unit.USD, True, 100)
TOTAL = Budget("a", Period.TOTAL, Unit.TOKENS, True, 400)
SOFT = Budget("a", Period.TOTAL, Unit.USD, False, 1)


class Budgets(RuleBasedStateMachine):
    holds = Bundle("holds")

    def __init__(self):
        super().__init__()
        self.store, self.now = MemoryStore(UTC), datetime(2026, 1, 1, tzinfo=UTC)
        self.spent, self.held = Counter(), Counter()

    @rule(target=holds, nanos=st.integers(0, 70), tokens=st.integers(0, 150))
    def reserve(self, nanos, tokens):
        wanted = Counter({self.now.date(): nanos, "tokens": tokens})
        after = self.spent + self.held + wanted
        hold = self.store.reserve("a", Amount(nanos, tokens), [SOFT, DAILY, TOTAL], self.now)
        assert isinstance(hold, Hold) == (after[self.now.date()] <= 100 and after["tokens"] <= 400)
        if not isinstance(hold, Hold):
            return multiple()
        self.held += wanted
        return hold, wanted

    @rule(taken=consumes(holds), percent=st.integers(0, 100), times=st.integers(1, 2))
    def settle(self, taken, percent, times):
        hold, wanted = taken
        used = {name: amount * percent // 100 for name, amount in wanted.items()}
        for _ in range(times):
            self.store.settle(hold, Amount(*used.values()))
        self.held -= wanted
        self.spent.update(used)

    @rule(hours=st.integers(1, 30))
    def time_passes(self, hours):
        self.now += timedelta(hours=hours)

    @invariant()
    def the_counters_match(self):
        standings = self.store.standings([DAILY, TOTAL], self.now)
        expected = [(self.spent[name], self.held[name]) for name in (self.now.date(), "tokens")]
        assert [(each.spent, each.held) for each in standings] == expected


TestBudgets = Budgets.TestCase
