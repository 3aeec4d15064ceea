import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.caps import Cap, CapRequest, CapRule, choose_cap, fit_cap


@pytest.mark.parametrize(
    ("ask", "rule", "cap"),
    [
        (CapRequest(output_limit=1000), CapRule(), Cap(1000, 16)),
        (CapRequest(asked=5), CapRule(), Cap(5, 5)),
        (CapRequest(asked=10**9), CapRule(), Cap(128_000, 16)),
        (CapRequest(asked=500, room=100), CapRule(), Cap(500, 16)),
        (CapRequest(asked=500, room=100, room_is_exact=True), CapRule(), Cap(100, 16)),
        (CapRequest(room=-50), CapRule(floor=64), Cap(64, 64)),
        (CapRequest(thinking_budget=2000, reasoning=True), CapRule(default=512), Cap(2512, 2256)),
        # Interleaved thinking may have a budget above the cap. That cap is never fitted.
        (CapRequest(asked=1000, thinking_budget=2000), CapRule(limit=1000), Cap(1000, 1000)),
    ],
)
def test_the_cap_and_its_floor(ask, rule, cap):
    assert choose_cap(ask, rule) == cap


@given(st.integers(16, 10**5), st.integers(0, 10**4), st.integers(0, 50), st.integers(0, 10**6))
def test_a_fitted_cap_is_affordable_useful_and_nearly_all_that_is(asked, fixed, rate, left):
    def cost(tokens):
        return fixed + rate * tokens

    fitted = fit_cap(Cap(asked, 16), cost, left)
    if cost(16) > left:
        assert fitted is None
    elif cost(asked) <= left:
        assert fitted == asked
    else:
        assert fitted >= 16 and cost(fitted) <= left
        assert fitted + 1 >= 0.89 * (left - fixed) / rate
