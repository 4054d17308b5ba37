from hypothesis import given, settings
from hypothesis import strategies as st

from requests_app.core.json_members import members
from requests_app.models.fields import compact_json

texts = st.text('a"\\[]{},:é', max_size=3)
values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@settings(settings.get_profile("seeded"), max_examples=60)
@given(st.dictionaries(texts, values, max_size=4) | values, st.integers(0, 1))
def test_it_finds_the_named_members_of_any_json(value, first):
    wanted = dict(list(value.items())[first::2]) if isinstance(value, dict) else {}
    assert members(compact_json(value), [*wanted, "missing"]) == wanted
