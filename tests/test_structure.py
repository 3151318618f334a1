"""The shape of the Rust code: imports point one way, and one name stands for one type."""

from collections import defaultdict

import pytest

from support.project import ROOT
from support.structure import Crate

FOLDERS = {"librsrs": ROOT / "src"} | {
    folder.parent.name: folder for folder in sorted(ROOT.glob("crates/*/src"))
}
# Modules that are no part of the shipped library. Their stand-ins may borrow a real type's name.
TEST_MODULES = {"channels", "check", "fuzz", "model", "sim", "stress", "tests"}
# Each of these names stands for one thing, although two files define it.
SAME_THING = {
    "Lock": "the real lock, and what replaces it under loom",
    "QueuePair": "the trait, and its implementation on real verbs",
}


@pytest.mark.parametrize("name", FOLDERS)
def test_no_files_depend_on_each_other_in_a_cycle(name):
    cycles = Crate(FOLDERS[name]).cycles()
    assert not cycles, "\n".join(cycles)


def test_no_file_is_compiled_by_path():
    folders = [*FOLDERS.values(), ROOT / "fuzz" / "targets"]
    files = [path for folder in folders for path in folder.rglob("*.rs")]
    assert files
    assert [path for path in files if "#[path" in path.read_text()] == []


def test_one_name_stands_for_one_type_in_the_library():
    files = defaultdict(list)
    for name in FOLDERS.keys() - {"cli"}:
        for module, source in Crate(FOLDERS[name]).sources.items():
            if TEST_MODULES.isdisjoint(module):
                for type_name in set(source.types):
                    files[type_name].append(str(source.path.relative_to(ROOT)))
    repeated = {name: sorted(paths) for name, paths in files.items() if len(paths) > 1}
    assert {name: paths for name, paths in repeated.items() if name not in SAME_THING} == {}
    assert repeated.keys() >= SAME_THING.keys(), "an exception is no longer needed"


@pytest.mark.parametrize(
    ("second", "has_cycle"),
    [
        ("use crate::first::First;", True),
        ("use super::{first::{self, First as Other}};", True),
        ("use crate::First;", True),
        ("use super::*;\nfn make() -> First {}", True),
        ("fn make() { crate::first::First::new() }", True),
        ("use crate::first;\nfn make() { first::First::new() }", True),
        ("pub use crate::First;", False),
        ("use other_crate::First;", False),
        ('// crate::First\nconst NAME: &str = "crate::First";', False),
        ("mod tests {\n    use crate::First;\n}", False),
    ],
)
def test_the_checker_finds_a_cycle_of_imports(tmp_path, second, has_cycle):
    (tmp_path / "lib.rs").write_text("mod first;\nmod second;\npub use first::First;")
    (tmp_path / "first.rs").write_text("pub struct First(crate::second::Second);")
    (tmp_path / "second.rs").write_text(f"pub struct Second;\n{second}")
    assert Crate(tmp_path).cycles() == ["first.rs -> second.rs -> first.rs"] * has_cycle


@pytest.mark.parametrize(
    ("body", "has_cycle"), [("self.stop()", True), ("other.shut_down()", True), ("", False)]
)
def test_the_checker_finds_a_cycle_of_methods(tmp_path, body, has_cycle):
    (tmp_path / "lib.rs").write_text(
        f"mod more;\nstruct Thing;\nimpl Thing {{\n    fn run(&self) {{ {body} }}\n}}"
    )
    (tmp_path / "more.rs").write_text(
        "impl crate::Thing {\n    fn stop(&self) {}\n    fn shut_down(&self) {}\n}"
    )
    assert Crate(tmp_path).cycles() == ["lib.rs -> more.rs -> lib.rs"] * has_cycle
