from tests.end_to_end.compatibility import public_names


def test_no_name_that_a_release_made_public_has_disappeared(site):
    listed = public_names.read_list()
    variables = [name.removeprefix("setting: ") for name in listed if name.startswith("setting: ")]
    today = public_names.collect(site, [*variables, "REINS_MADE_UP"])
    assert "setting: REINS_MADE_UP" not in today, "a variable that nothing reads must not count as a setting"
    assert not (gone := sorted(listed - today)), "These public names are gone:\n" + "\n".join(gone)
