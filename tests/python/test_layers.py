"""A folder of src/ includes only those that src/CMakeLists.txt lists above it."""

import re

from conftest import ROOT


def test_includes_point_upward():
    order = re.findall(r"add_subdirectory\((\w+)\)", (ROOT / "src/CMakeLists.txt").read_text())
    sources = [p for p in (ROOT / "src").rglob("*") if p.suffix in {".h", ".cpp", ".cuh", ".cu"}]
    assert sources
    for source in sources:
        own = source.relative_to(ROOT / "src").parts[0]
        used = set(re.findall(r'#include "(\w+)/', source.read_text())) - {"weft"}
        assert used <= set(order[: order.index(own) + 1]), source


def test_no_two_headers_define_one_name():
    """The linker would silently merge their inline members."""
    seen = {}
    for header in (ROOT / "src").rglob("*.h"):
        text = header.read_text()
        space = re.findall(r"^namespace (\S+) \{", text, re.M)[-1:]
        for name in re.findall(r"^(?:struct|class|enum class) (\w+)(?: :.*)? \{", text, re.M):
            assert seen.setdefault((*space, name), header) == header, name
