"""Finds out which Rust source files of a crate depend on which, without compiling them.

File A depends on file B if A names something that B defines, directly or through re-exports.
`mod x;` and `pub use` alone make no dependency. A call of a method counts too, where the method is
in an `impl` block outside its type's file and the call can be recognised without knowing types.
"""

import graphlib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

Name = tuple[str, ...]

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\br(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
USE = re.compile(r"(\bpub(?:\([^)]*\))?\s+)?\buse\s+([^;<]+);")
PATH = re.compile(r"(?<![\w.:])\w+(?:::\w+)*")
DEFINITION = re.compile(r"\b(?:struct|enum|union|trait|type|fn|const|static|macro_rules!)\s+(\w+)")
TYPE = re.compile(r"^(?:pub(?:\([^)]*\))? )?(?:struct|enum|union|trait|type) (\w+)", re.MULTILINE)
INHERENT_IMPL = re.compile(r"^impl(?:<[^>]*>)? ([\w:]+)(?:<[^{]*>)? \{(.*?)^\}", re.M | re.S)


def expand(tree: str) -> Iterator[tuple[Name, str]]:
    """Yields each path of a `use` tree, with the name that it binds."""
    prefixes: list[Name] = [()]
    for text, delimiter in re.findall(r"([^{},]*)([{},]|$)", tree):
        text, _, alias = text.strip().partition(" as ")
        path = prefixes[-1] + tuple(part for part in text.split("::") if part not in ("", "self"))
        if delimiter == "{":
            prefixes.append(path)
        elif text:
            yield path, alias or path[-1]
        if delimiter == "}":
            prefixes.pop()


class Source:
    """One file, without its comments, its literals and its inline test module."""

    def __init__(self, path: Path):
        self.path = path
        code = COMMENT_OR_LITERAL.sub('""', path.read_text())
        code = re.sub(r"^mod tests \{.*?^\}", "", code, flags=re.M | re.S)
        uses = [
            (bool(public), *leaf) for public, tree in USE.findall(code) for leaf in expand(tree)
        ]
        self.code = USE.sub("", code)
        self.bindings = {name: path for _, path, name in uses}
        self.globs = [path[:-1] for _, path, name in uses if name == "*"]
        self.definitions = set(DEFINITION.findall(self.code))
        self.types = TYPE.findall(self.code)
        self.impls = INHERENT_IMPL.findall(self.code)
        self.mentions = {tuple(path.split("::")) for path in PATH.findall(self.code)}
        self.mentions |= {path for public, path, name in uses if not public and name != "*"}


class Crate:
    def __init__(self, folder: Path):
        self.folder = folder
        self.sources: dict[Name, Source] = {}
        for path in sorted(folder.rglob("*.rs")):
            *parents, last = path.relative_to(folder).with_suffix("").parts
            is_index = last == "mod" or (not parents and last in ("lib", "main"))
            self.sources[tuple(parents) if is_index else (*parents, last)] = Source(path)

    def resolve(self, module: Name, path: Name, seen: tuple = ()) -> Name | None:
        """The module that defines `path` as `module` sees it. None for modules and other crates."""
        if not path or (module, path[0]) in seen:
            return None
        source, first, rest = self.sources[module], path[0], path[1:]
        seen += ((module, first),)
        if first in ("crate", "super", "self"):
            return self.resolve(
                {"crate": (), "super": module[:-1], "self": module}[first], rest, seen
            )
        if rest and (*module, first) in self.sources:
            return self.resolve((*module, first), rest, seen)
        if first in source.bindings:
            return self.resolve(module, source.bindings[first] + rest, seen)
        if first in source.definitions:
            return module
        found = (self.resolve(module, glob + path, seen) for glob in source.globs)
        return next((module for module in found if module is not None), None)

    def method_calls(self) -> Iterator[tuple[Name, Name]]:
        """Yields (caller, definer) for the methods that are defined outside their type's file."""
        functions = Counter(
            name
            for source in self.sources.values()
            for name in re.findall(r"\bfn (\w+)", source.code)
        )
        impls = [
            (module, (self.resolve(module, tuple(name.split("::"))), name.split("::")[-1]), body)
            for module, source in self.sources.items()
            for name, body in source.impls
        ]
        for definer, owner, body in impls:
            for method in re.findall(r"\bfn (\w+)", body) if owner[0] != definer else []:
                on_self = re.compile(rf"\b(self\s*\.|Self::){method}\b")
                yield from (
                    (it, definer) for it, of, code in impls if of == owner and on_self.search(code)
                )
                # A name of one word, such as `map`, may belong to the standard library.
                if functions[method] == 1 and "_" in method:
                    call = re.compile(rf"\.{method}\(|::{method}\b")
                    yield from (
                        (it, definer)
                        for it, source in self.sources.items()
                        if call.search(source.code)
                    )

    def dependencies(self) -> dict[Name, set[Name]]:
        graph = {
            module: {self.resolve(module, path) for path in source.mentions}
            for module, source in self.sources.items()
        }
        for caller, definer in self.method_calls():
            graph[caller].add(definer)
        return {module: needed - {module, None} for module, needed in graph.items()}

    def cycles(self) -> list[str]:
        """Cycles such as "a.rs -> b.rs -> a.rs". Each group of entangled files has one or more."""
        graph = {module: sorted(needed) for module, needed in self.dependencies().items()}
        found = []
        while True:
            try:
                graphlib.TopologicalSorter(graph).prepare()
                return found
            except graphlib.CycleError as error:
                cycle = error.args[1][::-1]
                graph[cycle[0]].remove(cycle[1])
                paths = (self.sources[module].path.relative_to(self.folder) for module in cycle)
                found.append(" -> ".join(map(str, paths)))
