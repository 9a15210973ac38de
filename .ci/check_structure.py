"""Checks two structural rules on the Rust sources below the current directory.

1. The inherent methods of a type are in at most MAX_IMPL_FILES files.
2. No files import each other in a cycle. A `pub use` re-export is not an import: a name that is
   imported through one counts as an import of the file that defines it. Tests are left out.

Arguments restrict the check to crates whose root file starts with one of them.
"""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

MAX_IMPL_FILES = 3

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|\br(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL
)
INLINE_TESTS = re.compile(r"^#\[cfg\(test\)\]\nmod \w+ \{.*?^\}", re.MULTILINE | re.DOTALL)
MODULE = re.compile(r"^(#\[cfg\(test\)\]\n)?(?:pub\S* )?mod (\w+);", re.MULTILINE)
USE = re.compile(r"^( *)(pub\S* )?use ([^;]+);", re.MULTILINE)
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")
INHERENT_IMPL = re.compile(r"^impl(?!.* for )(?:<.*?>)? ((?:\w+::)*\w+)(?:<.*>)? \{", re.MULTILINE)

type Segments = list[str]


@dataclass(eq=False)
class Module:
    """One source file. `imports` maps each name that a `use` binds to its path."""

    path: Path
    parent: Module | None
    code: str
    children: dict[str, Module] = field(default_factory=dict)
    imports: dict[str, Segments] = field(default_factory=dict)
    used_paths: list[Segments] = field(default_factory=list)


def expand_use_tree(tree: str) -> Iterator[tuple[str, Segments]]:
    """Yields the bound name and the path of each leaf of `tree`, such as `a::{b, c as d}`."""
    prefixes: list[Segments] = [[]]
    for text, delimiter in re.findall(r"([^{},]*)([{},]|$)", tree):
        path, _, alias = text.strip().partition(" as ")
        segments = prefixes[-1] + [segment for segment in path.split("::") if segment]
        if delimiter == "{":
            prefixes.append(segments)
            continue
        if path:
            segments = segments[:-1] if path == "self" else segments
            yield alias or segments[-1], segments
        if delimiter == "}":
            prefixes.pop()


def load_module(path: Path, parent: Module | None) -> Module:
    """Reads the file at `path`, and the files of the modules that it declares."""
    code = INLINE_TESTS.sub("", COMMENT_OR_LITERAL.sub("", path.read_text()))
    module = Module(path, parent, code)
    body = MODULE.sub("", USE.sub("", code))
    for indentation, is_reexport, tree in USE.findall(code):
        for name, segments in expand_use_tree(tree):
            if not indentation:
                module.imports[name] = segments
            if not is_reexport or name in re.findall(r"\w+", body):
                module.used_paths.append(segments)
    module.used_paths += [found.split("::") for found in PATH.findall(body)]
    directory = path.parent if parent is None or path.name == "mod.rs" else path.with_suffix("")
    for is_test, name in MODULE.findall(code):
        for candidate in (directory / f"{name}.rs", directory / name / "mod.rs"):
            if not is_test and candidate.exists():
                module.children[name] = load_module(candidate, module)
    return module


def resolve_path(module: Module, segments: Segments) -> Module | None:
    """Returns the module that defines the item at `segments`, or None if another crate does."""
    if not segments:
        return module
    first, *rest = segments
    if first == "crate" and module.parent:
        return resolve_path(module.parent, segments)
    if first in ("crate", "self"):
        return resolve_path(module, rest)
    if first == "super" and module.parent:
        return resolve_path(module.parent, rest)
    if first in module.children:
        return resolve_path(module.children[first], rest)
    imported = module.imports.get(first)
    if imported is None or first == "*":
        return module
    if imported[0] not in ("crate", "self", "super", *module.children):
        return None
    return resolve_path(module, imported + rest)


def walk_modules(module: Module) -> Iterator[Module]:
    """Yields `module` and all of its descendants."""
    yield module
    for child in module.children.values():
        yield from walk_modules(child)


def find_violations(crate_root: Path) -> Iterator[str]:
    """Yields a message for each violation in the crate whose root file is `crate_root`."""
    imported_files: dict[Path, set[Path]] = {}
    impl_files: dict[tuple[str, Module | None], set[str]] = defaultdict(set)
    for module in walk_modules(load_module(crate_root, None)):
        targets = (resolve_path(module, segments) for segments in module.used_paths)
        imported_files[module.path] = {target.path for target in targets if target} - {module.path}
        for type_path in INHERENT_IMPL.findall(module.code):
            segments = type_path.split("::")
            impl_files[segments[-1], resolve_path(module, segments)].add(str(module.path))
    for (type_name, _), files in impl_files.items():
        if len(files) > MAX_IMPL_FILES:
            yield f"{type_name} has methods in {len(files)} files: {', '.join(sorted(files))}"
    while True:
        try:
            TopologicalSorter(imported_files).prepare()
            return
        except CycleError as error:
            cycle: list[Path] = error.args[1][::-1]
            yield "import cycle: " + " -> ".join(map(str, cycle))
            imported_files[cycle[-2]].remove(cycle[-1])


def main() -> int:
    """Prints each violation, and returns the exit status."""
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.rs"]
    files = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    crate_roots = [
        path
        for path in map(Path, files)
        if path.name in ("lib.rs", "main.rs") and str(path).startswith(tuple(sys.argv[1:]) or "")
    ]
    if not crate_roots:
        sys.exit("error: no lib.rs or main.rs was found; run this from the project's root")
    violations = [message for root in crate_roots for message in find_violations(root)]
    print(*violations, f"{len(crate_roots)} crates, {len(violations)} violations", sep="\n")
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
