from jaxreplay.backend.memory import format_bytes


def test_a_size_that_rounds_up_takes_the_next_unit():
    assert [format_bytes(x) for x in (999, 999_400, 999_700)] == ["999 bytes", "999 kB", "1 MB"]
