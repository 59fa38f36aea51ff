"""What "still the same" means: anything may be added, and nothing changed or silently removed."""

import pytest

# Prose, hints at a cause, and what belongs to one run or one installation.
MAY_DIFFER = {"message", "versions", "bundle", "data", "finished"}
# Fields that a release withdrew. The changelog names what takes the place of each.
WITHDRAWN = {"moved", "rank", "slide_rank", "heat_range"}


def assert_values_kept(released, today, *, rel=1e-3, where="$"):
    """Check that `today` has each of `released`'s values. Numbers may differ by rounding."""
    if isinstance(released, dict):
        for key, value in _promised(released):
            assert key in today, f"{where}.{key} is gone"
            if key == "format_version":
                assert today[key] >= value
            elif key not in MAY_DIFFER:
                assert_values_kept(value, today[key], rel=rel, where=f"{where}.{key}")
    elif isinstance(released, list):
        assert len(today) == len(released), where
        for index, (before, now) in enumerate(zip(released, today, strict=True)):
            assert_values_kept(before, now, rel=rel, where=f"{where}[{index}]")
    elif isinstance(released, float):
        assert today == pytest.approx(released, rel=rel, abs=1e-6), where
    else:
        assert today == released, where


def assert_fields_kept(released, today, where="$"):
    """Check that `today` has each of `released`'s fields, with a value of the same JSON type."""
    if released is None or today is None:
        return
    assert _json_type(today) is _json_type(released), where
    if isinstance(released, dict):
        for key, value in _promised(released):
            assert key in today, f"{where}.{key} is gone"
            if key != "versions":  # Its keys are whichever libraries are installed.
                assert_fields_kept(value, today[key], f"{where}.{key}")
    elif isinstance(released, list) and released and not isinstance(released[0], str):
        assert today, f"{where} is empty"
        assert_fields_kept(released[0], today[0], f"{where}[0]")


def assert_table_kept(released, today):
    """Check that rows read from CSV have the released columns and values."""

    def parsed(rows):
        numeric = {"score", "p_value"}
        return [{k: float(v) if v and k in numeric else v for k, v in r.items()} for r in rows]

    assert_values_kept(parsed(released), parsed(today))


def _promised(released):
    return [(key, value) for key, value in released.items() if key not in WITHDRAWN]


def _json_type(value):
    return {int: float, tuple: list}.get(type(value), type(value))
