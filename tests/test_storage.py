"""Places on a disk: what lies within what, and what can be written."""

import os
import sys

import pytest

from dien_batch import DienError
from dien_batch._storage import Location


@pytest.fixture
def place(tmp_path):
    for name in ("data/day", "database", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "data/pairs").touch()
    links = {"latest": "data", "today": "data/day", "alias": "data/pairs", "broken": "data/new"}
    for name, target in (links | {"data/away": "elsewhere"}).items():
        (tmp_path / name).symlink_to(tmp_path / target)
    return lambda name: Location.parse(f"{tmp_path}/{name}")


@pytest.mark.parametrize(
    ("inner", "outer", "expected"),
    [
        ("latest/pairs", "data/pairs", True),
        ("data/pairs", "alias", True),
        ("data/new/out", "latest", True),
        ("today/new", "data", True),
        ("today/../pairs", "data/pairs", True),
        ("latest/away/out", "data", True),
        ("latest/new/out", "broken", True),
        ("database", "data", False),
        ("latest/new", "data/pairs", False),
        ("data", "latest/day", False),
        ("data/new", "data/newer", False),
    ],
)
def test_links_do_not_hide_that_one_place_lies_within_another(place, inner, outer, expected):
    assert place(inner).is_within(place(outer)) == expected


def test_asking_whether_a_place_is_writable_leaves_nothing(place, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    for name in ("data", "data/pairs", "latest/new/deeper"):
        place(name).require_writable()
    for name in ("data/pairs/below", "broken/below"):
        with pytest.raises(DienError, match=f"Cannot write to .*{name}"):
            place(name).require_writable()
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_name_that_is_not_utf_8_is_explained(tmp_path):
    file = tmp_path / os.fsdecode(b"caf\xe9")
    file.touch()
    for look in (lambda: Location.parse(file), Location.parse(tmp_path).entries):
        with pytest.raises(DienError, match=r"not UTF-8.*caf"):
            look()
