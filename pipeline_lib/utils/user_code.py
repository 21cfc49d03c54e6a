"""A user's own Python code: found, checked and hashed without running it, and imported only if it is still the same."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Self

from pipeline_lib.errors import ReelmillError
from pipeline_lib.utils.hashing import digest

_LIBRARY = __name__.partition(".")[0]  # A checkout has it beside params.yaml, and an upgrade must restart no run.
_INSTALL_FOLDERS = ("site-packages", "dist-packages")


@dataclass(frozen=True)
class UserCode:
    """A module, and the user's other modules that it imports at any depth. Installed libraries are left out."""

    module: str
    folders: tuple[Path, ...]  # searched before `sys.path`
    files: dict[str, Path]  # by module name
    digest: str
    names: frozenset[str]  # of all that these files define, assign or import

    @classmethod
    def find(cls, module: str, folders: Sequence[Path] = ()) -> Self | None:
        """None if there is no such module. Raises `ReelmillError` for a syntax error."""
        package = module.partition(".")[0]
        own_folders = list(folders)
        if not _file_of(module, own_folders):
            own_folders += _folders_on_sys_path(package)
        if not _file_of(module, own_folders):
            return None
        loose_folders = [folder for folder in own_folders if folder.name not in _INSTALL_FOLDERS]

        files: dict[str, Path] = {}
        names: set[str] = set()
        waiting = [module]
        while waiting:
            name = waiting.pop()
            top = name.partition(".")[0]
            if not name or name in files or top == _LIBRARY:
                continue
            waiting.append(name.rpartition(".")[0])
            if path := _file_of(name, own_folders if top == package else loose_folders):
                files[name] = path
                tree = _parse(path)
                names.update(_bound_names(tree))
                waiting += _imported_modules(tree, name, is_package=path.name == "__init__.py")
        return cls(module, tuple(folders), files, _digest_of(files), frozenset(names))

    def load(self) -> ModuleType:
        """Import it afresh, since this process may hold an older version."""
        if _digest_of(self.files) != self.digest:
            raise ReelmillError(f"{self.files[self.module]}, or code that it imports, has just changed. Run again.")
        first = [str(folder) for folder in self.folders]
        sys.path[:] = first + [folder for folder in sys.path if folder not in first]
        for name, path in self.files.items():
            if any(path.is_relative_to(folder) for folder in self.folders) and name not in sys.stdlib_module_names:
                sys.modules.pop(name, None)
                # Python takes compiled code for current if the size and the second of the last edit are the same.
                Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
        importlib.invalidate_caches()
        module = importlib.import_module(self.module)
        for name, path in self.files.items():
            imported = getattr(sys.modules.get(name), "__file__", str(path))
            if not (imported and path.samefile(imported)):
                raise ReelmillError(f"{path} is hidden by another module named {name}, in {imported}. Rename it.")
        return module


def _file_of(module: str, folders: Sequence[Path]) -> Path | None:
    for folder in folders:
        base = folder.joinpath(*module.split("."))
        for path in (base / "__init__.py", base.with_name(f"{base.name}.py")):
            if path.is_file():
                return path
    return None


def _folders_on_sys_path(package: str) -> list[Path]:
    """Those that hold this top-level module or package."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # `__main__` has no spec.
        return []
    if spec is None:
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.has_location and spec.origin else [])
    return [Path(place).parent for place in places]


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise ReelmillError(f"{path}, line {error.lineno}: {error.msg}. Correct the Python there") from error
    except ValueError as error:
        raise ReelmillError(f"{path} is not Python source ({error}). Save it as UTF-8") from error


def _imported_modules(tree: ast.Module, module: str, is_package: bool) -> Iterator[str]:
    """And the names that are taken from them, since some of those are submodules."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = module.split(".")
            base = parents[: len(parents) + is_package - node.level] if node.level else []
            if node.module:
                base.append(node.module)
            yield from (".".join([*base, alias.name]) for alias in node.names)


def _bound_names(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Assign):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            yield node.target.id


def _digest_of(files: dict[str, Path]) -> str:
    """By content and module name, so that it is the same in any folder and with either kind of line ending."""
    sources = {name: path.read_bytes().replace(b"\r\n", b"\n") for name, path in files.items()}
    return digest({name: hashlib.sha256(source).hexdigest() for name, source in sources.items()})
