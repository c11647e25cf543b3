"""Runs as an intercepted program's Python starts, and waits for it to import what we serve.

The program may start other Pythons, which are older or lack anygpu, and it may set variables that
NumPy reads when imported. So this file imports only what Python has already loaded by itself.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
VARIABLE = "ANYGPU_EXEC"
TORCH_VARIABLE = "ANYGPU_EXEC_TORCH"  # which only the command sets, and `intercept` does not
CUDA_VARIABLE = "ANYGPU_EXEC_CUDA"  # likewise, with --all

# For each package that we serve, the module whose `serve(settings)` is called once it is imported.
_SERVERS = {"onnxruntime": "anygpu.ort.standin", "onnxruntime_genai": "anygpu.ort.standin.genai"}
_TORCH_SERVER = "anygpu.cli.exec_torch"
_CUDA_SERVER = "anygpu.cli.exec_cuda"
_DISTRIBUTIONS = "anygpu.ort.distributions"
_TORCH_DIRECTML = "anygpu.cli.torch_directml"


def _warn(problem: str) -> None:
    if sys.stderr is not None:  # pythonw has none
        sys.stderr.write(f"warning: {problem}\n")


class _Loader:
    """Runs a package's own loader, and then an action."""

    def __init__(self, loader: "Any", action: "Callable[[], None]") -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action()


class _Watcher:
    """A finder that finds what the others do. Finding a package does not import it."""

    def __init__(self, package: str, action: "Callable[[], None]") -> None:
        self._package, self._action = package, action
        self._searching = False  # another watcher would ask this one in turn

    def find_spec(
        self, name: str, path: "Any" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != self._package or self._searching:
            return None
        self._searching = True
        try:
            finders = [x for x in sys.meta_path if hasattr(x, "find_spec")]
            spec = next(filter(None, (x.find_spec(name, path, target) for x in finders)), None)
        finally:
            self._searching = False
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(spec.loader, self._action)  # type: ignore[assignment]
        return spec


def when_imported(package: str, action: "Callable[[], None]") -> None:
    """Call `action` now if the package has been imported, and otherwise once it is."""
    if sys.modules.get(package) is not None:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(package, action))


def _serve_when_imported(package: str, server: str, settings: str) -> None:
    def serve() -> None:
        try:
            module = __import__(server, fromlist=["serve"])
        except Exception as error:  # an older Python can fail in other ways than ImportError
            _warn(f"anygpu cannot serve {package} in {sys.executable}: {error}")
        else:
            module.serve(settings)

    when_imported(package, serve)


class _TorchDirectml:
    """Finds and loads ours in place of any other, in a Python that has PyTorch and anygpu."""

    def find_spec(
        self, name: str, path: "Any" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "torch_directml":
            return None
        from importlib.util import find_spec, spec_from_loader

        if not all(map(find_spec, ("torch", "anygpu"))):
            return None
        return spec_from_loader(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        try:
            ours = __import__(_TORCH_DIRECTML, fromlist=["__all__"])
        except Exception as error:  # which a program that can do without would not catch
            problem = f"anygpu cannot serve torch_directml in {sys.executable}: {error}"
            _warn(problem)
            raise ImportError(problem, name="torch_directml") from error
        vars(module).update({name: getattr(ours, name) for name in ours.__all__})
        module.__file__ = ours.__file__


class _Distributions:
    """Programs also look for DirectML among what is installed."""

    def find_spec(self, *_: object) -> None:
        return None

    def find_distributions(self, context: "Any" = None) -> "Iterator[Any]":
        if "path" in vars(context or self):  # pip asks what a folder really has
            return iter(())
        try:
            find = __import__(_DISTRIBUTIONS, fromlist=["find"]).find
        except Exception:  # as in a Python that lacks anygpu
            return iter(())
        found: list[Any] = find(getattr(context, "name", None), TORCH_VARIABLE in os.environ)
        return iter(found)


def watch(settings: str) -> None:
    """Serve the packages that are imported, and the others when they are."""
    if not any(type(x).__name__ == _Distributions.__name__ for x in sys.meta_path):
        sys.meta_path.append(_Distributions())
    for package, server in _SERVERS.items():
        _serve_when_imported(package, server, settings)


def _start() -> None:
    sys.path[:] = [x for x in sys.path if os.path.normcase(x) != os.path.normcase(FOLDER)]
    if VARIABLE in os.environ:
        watch(os.environ[VARIABLE])
        if TORCH_VARIABLE in os.environ:
            _serve_when_imported("anygpu.torch", _TORCH_SERVER, os.environ[VARIABLE])
            sys.meta_path.insert(0, _TorchDirectml())
        if CUDA_VARIABLE in os.environ:
            _serve_when_imported("torch", _CUDA_SERVER, os.environ[VARIABLE])
    # This file hid the installation's own. If there is none, `site` expects the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


if __name__ == "sitecustomize":
    _start()
