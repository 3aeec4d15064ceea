import io
import json

from hypothesis import given
from hypothesis import strategies as st

from gateway.dialects.batch_input import items_of

TEXTS = st.text('"\\[]{},\n é')
VALUES = st.recursive(
    TEXTS | st.none(), lambda v: st.lists(v) | st.dictionaries(TEXTS, v), max_leaves=6
)


class Trickle(io.BytesIO):
    def __init__(self, content, most):
        super().__init__(content)
        self._most = most

    def read(self, size):
        return super().read(min(size, self._most))


@given(st.lists(st.dictionaries(TEXTS, VALUES, max_size=3)), st.integers(1, 40), st.booleans())
def test_requests_are_cut_out_whole_wherever_a_read_ends(requests, most, indented):
    body = json.dumps({"requests": requests}, indent=indented or None, ensure_ascii=False).encode()
    found = [(number, json.loads(item)) for number, item in items_of(Trickle(body, most), 10_000)]
    assert found == list(enumerate(requests, 1))
