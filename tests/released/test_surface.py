"""No released name, argument, default, gin name or flag has gone."""

import json

import pytest

from tests.helpers import DATA, run_python

RELEASED = json.loads((DATA / "released_surface.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def today():
    # A process of its own, since other tests register names with gin.
    code = "import runpy; runpy.run_module('tests.released.surface', run_name='__main__')"
    # Only the released modules are imported: others need torch, which the quick tests lack.
    owners = {name.rpartition(".")[0] for name in RELEASED["names"]}
    return json.loads(run_python(code, *owners))


def broken_calls(old, new):
    """The old parameters that cannot be passed as before, and the new ones that must be."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            kept = any(new_kind == kind for _, new_kind, _ in new)
        else:
            new_place, new_kind, new_default = now.get(name, (None, None, None))
            in_place = (new_place, new_kind) == (place, kind)
            by_name = kind == "KEYWORD_ONLY" and new_kind is not None
            kept = (in_place or by_name) and default in (None, new_default)
        if not kept:
            yield name
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default is None and not kind.startswith("VAR_"):
            yield name


def test_a_moved_renamed_changed_or_required_parameter_counts_as_a_break():
    a, b = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert list(broken_calls([a, b], [a, b, ["c", "KEYWORD_ONLY", "2"]])) == []
    assert list(broken_calls([a, b], [b, a])) == ["a", "b"]
    assert list(broken_calls([a, b], [a, [*b[:2], "2"]])) == ["b"]
    assert list(broken_calls([a], [["c", *a[1:]]])) == ["a", "c"]


def test_every_name_is_there_and_takes_its_arguments(today):
    assert RELEASED["names"].keys() - today["names"].keys() == set()
    broken = {
        name: list(broken_calls(old, today["names"][name]))
        for name, old in RELEASED["names"].items()
        if old is not None
    }
    assert {name: lost for name, lost in broken.items() if lost} == {}


def test_gin_knows_every_name_and_binds_every_parameter(today):
    assert RELEASED["gin"].keys() - today["gin"].keys() == set()
    lost = {name: set(old) - set(today["gin"][name]) for name, old in RELEASED["gin"].items()}
    assert {name: names for name, names in lost.items() if names} == {}


def test_every_flag_has_its_default_and_its_choices(today):
    for flag, (default, choices) in RELEASED["flags"].items():
        new_default, new_choices = today["flags"][flag]
        assert (flag, new_default) == (flag, default)
        assert not new_choices or set(choices) <= set(new_choices)
