"""What a model's own code depends on. Python's audit events show the modules and files that it reads.

They do not show the environment, a test for a file, or what a library's native code opens. Code that mentions
such a thing is in doubt, and is run and traced in every build.
"""

import ast
import contextlib
import functools
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from qplan.build.cache import digests, environment

# They read files only through Python, but for the names below.
_LIBRARIES = {"torch", "torchvision", "numpy", "transformers", "einops", "yaml", "typing_extensions", "qplan"}
_UNSEEN = {
    *("environ", "environb", "getenv", "getenvb", "expandvars", "expanduser", "home", "argv", "stdin"),
    *("exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink", "readlink"),
    *("stat", "lstat", "access", "getsize", "getmtime", "which", "gethostname", "uname", "cpu_count"),
    *("parse_args", "parse_known_args", "import_module", "__import__", "sys.modules"),
    *("from_pretrained", "pipeline", "hub", "from_file", "jit.load", "export.load", "load_library"),
    *("read_file", "read_image", "decode_image", "Thread", "ThreadPoolExecutor"),
}
_READS = {"open", "os.listdir", "os.scandir"}
_ESCAPES = {
    *("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "os.chdir"),
    *("socket.connect", "sqlite3.connect", "ctypes.dlopen"),
}
_EVENTS = {"exec", "pickle.find_class", *_READS, *_ESCAPES}
_PYTHON_2 = {"__builtin__", "copy_reg"}  # as torch.save spells two modules

Reads = Mapping[str, str | None]  # the state of each file or folder
_watches: list["CodeWatch"] = []


def are_unchanged(reads: Reads) -> bool:
    return all(_state(Path(path)) == state for path, state in reads.items())


class CodeWatch:
    def __init__(self, scripts: Iterable[Path]) -> None:
        """`scripts` are the files that the user names."""
        self._scripts, self._doubt = [str(path) for path in scripts], ""
        self._reads: dict[str, str | None] = {}
        self._modules: set[str] = set()  # the user's files that have run
        self._imports: set[str] = set()  # the top-level names that those, or a pickle, import
        self._hashing = threading.local()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _install()
        _watches.append(self)
        try:
            yield
        finally:
            _watches.remove(self)

    @property
    def reads(self) -> Reads:
        """With each place where a new file would change what an import finds."""
        folders = [Path(entry).absolute() for entry in sys.path if not _is_installed(entry)]
        places = [
            folder / f"{name}{end}" for folder in folders for name in self._imports for end in ("", ".py")
        ]
        places += [path.parent for path in map(Path, self._modules) if path.name == "__init__.py"]
        return {str(path): _state(path) for path in sorted(places)} | self._reads

    @property
    def doubt(self) -> str | None:
        """Why `reads` may not be all, so far."""
        early = [script for script in self._scripts if script not in self._modules]
        for name in sorted(self._imports - sys.stdlib_module_names - _PYTHON_2 - _LIBRARIES):
            parts = [module for key, module in [*sys.modules.items()] if key.partition(".")[0] == name]
            for module in parts:
                file = getattr(module, "__file__", None)
                if file and _is_installed(file):
                    return f"its code imports {name}, whose reads cannot be seen"
                if file not in self._modules and (file or not hasattr(module, "__path__")):
                    early.append(file or name)
        return f"{Path(early[0]).name} was imported before this build" if early else self._doubt or None

    def see(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        if getattr(self._hashing, "now", False):
            return
        self._hashing.now = True
        try:
            if event == "exec":
                self._ran(arguments[0])
            elif event == "pickle.find_class":
                self._imports.add(arguments[0].partition(".")[0])
            elif self._is_users(frame):
                self._did(event, arguments)
        except Exception as error:  # it would surface inside the code that is being watched
            self._doubt = f"its code cannot be followed ({type(error).__name__})"
        finally:
            self._hashing.now = False

    def _is_users(self, frame: FrameType | None) -> bool:
        """Whether the user's code caused it, other than by importing a library."""
        while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
            if frame.f_code.co_filename in self._modules:
                return True
            frame = frame.f_back
        return False

    def _did(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _ESCAPES:
            self._doubt = f"its code calls {event}"
        elif not isinstance(arguments[0], int):  # a descriptor was seen when it was opened
            path = Path(os.fsdecode(arguments[0] or ".")).absolute()
            if _is_installed(str(path)) or str(path) == os.devnull:
                return
            if event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY:
                self._doubt = f"its code writes {path.name}"
            elif path.exists() and not (path.is_file() or path.is_dir()):
                self._doubt = f"its code reads {path.name}, which is no plain file"
            elif str(path) not in self._reads:
                self._reads[str(path)] = _state(path)

    def _ran(self, code: object) -> None:
        if not isinstance(code, CodeType) or (file := code.co_filename).startswith("<"):
            return
        if file not in self._scripts and (_is_installed(file) or Path(file).resolve() in _own_files()):
            return
        text, name = Path(file).read_bytes(), Path(file).name
        self._modules.add(file)
        self._reads[str(Path(file).absolute())] = digests.of_bytes(text)
        if compile(text, file, "exec", dont_inherit=True) != code:
            self._doubt = f"Python ran other code than {name} holds"
        for node in _nodes(ast.parse(text)):
            if isinstance(node, ast.Import):
                self._imports.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                self._imports.add(node.module.partition(".")[0])
            for word in _UNSEEN.intersection(_words(node)):
                self._doubt = f"{name} uses {word}"


def _nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Without what runs only when the file is a script."""
    yield node
    guarded = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
    for child in node.orelse if isinstance(node, ast.If) and guarded else ast.iter_child_nodes(node):
        yield from _nodes(child)


def _words(node: ast.AST) -> list[str]:
    """The names that it uses, alone and with their owner."""
    if isinstance(node, ast.Name):
        return [node.id] if isinstance(node.ctx, ast.Load) else []
    if isinstance(node, ast.Attribute):
        owner = getattr(node.value, "attr", None) or getattr(node.value, "id", "")
        return [node.attr, f"{owner}.{node.attr}"]
    if isinstance(node, ast.ImportFrom):
        owner = (node.module or "").rpartition(".")[2]
        return [owner, *(word for alias in node.names for word in (alias.name, f"{owner}.{alias.name}"))]
    return []


def _state(path: Path) -> str | None:
    try:
        if path.is_dir():
            return digests.of_values(
                sorted(item.name for item in path.iterdir() if item.name != "__pycache__")
            )
        return digests.of_file(path) if path.is_file() else None
    except OSError:
        return None


def _is_installed(path: str) -> bool:
    """The environment's digest stands for these."""
    return f"{path}/".startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(f"{folder}/" for folder in folders)


@functools.cache
def _own_files() -> set[Path]:
    return {path.resolve() for path in environment.source_files().values()}


@functools.cache
def _install() -> None:
    """Once, since an audit hook cannot be removed."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            for watch in [*_watches]:
                watch.see(event, arguments, sys._getframe().f_back)

    sys.addaudithook(hook)
