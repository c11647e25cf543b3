"""`anygpu exec` and `anygpu.ort.intercept`. The programs here make their own assertions."""

import os
import signal
import subprocess
import sys
import textwrap
import zipfile

import onnx
import pytest

from tests.ort.launching import EXEC, python, reported

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork or signals")

MIRROR = """
import atexit, sys, warnings
print(sys.argv, sys.path, __name__, __file__, __package__, sorted(globals()), sys.stdin.read())
print([name for name in ("anygpu", "numpy", "onnxruntime", "typer") if name in sys.modules])
atexit.register(print, "the end")
warnings.warn("a warning")
if "fail" in sys.argv:
    raise KeyError("a failure")
sys.exit(7)
"""

HELPERS = """
import warnings
import numpy as np
import onnxruntime as rt
from anygpu.ort.tally import TALLY

DML, CUDA, CPU = (f"{name}ExecutionProvider" for name in ("Dml", "CUDA", "CPU"))
X = np.array([1.1, 2.3, 3.7], np.float32)
warnings.simplefilter("error", UserWarning)

def on_gpu(session):
    before = TALLY.dispatches
    np.testing.assert_allclose(session.run(None, {"x": X})[0], X * X + X, rtol=1e-6)
    return TALLY.dispatches > before

def open_with(*arguments, options=None):
    return rt.InferenceSession("model.onnx", options, *arguments)

def check_memory(session, name, index):
    value = rt.OrtValue.ortvalue_from_numpy(X, name, index)
    for _ in range(2):
        binding = session.io_binding()
        binding.bind_input("x", name, index, np.float32, value.shape(), value.data_ptr())
        binding.bind_output("y", device_type=name, device_id=index)
        session.run_with_iobinding(binding)
        [value] = binding.get_outputs()
        assert value.device_name() == name
    once = X * X + X
    np.testing.assert_allclose(value.numpy(), once * once + once, rtol=1e-6)
"""


@pytest.fixture
def program(tmp_path):
    """Save a program beside a model and the helpers, and run Python with the given arguments."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> '
        "test (float[N] x) => (float[N] y) { square = Mul(x, x) y = Add(square, x) }"
    )
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "helpers.py").write_text(HELPERS)

    def run(source, *before, **variables):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        result = python(*before, "program.py", cwd=tmp_path, **variables)
        assert result.returncode == 0, result.stderr
        return result

    return run


@pytest.mark.parametrize(
    ("options", "command"),
    [
        ((), ["tool/__main__.py", "--all", "-m", "--help", "--", "*", "", "~", "a b"]),
        (("--report",), ["tool/__main__.py", "fail"]),
        ((), ["-m", "tool", "--report", "fail"]),
        (("--all",), ["tool"]),
        ((), ["tool.zip"]),
        ((), ["missing.py"]),
    ],
)
def test_a_program_runs_as_under_python(tmp_path, options, command):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/__main__.py").write_text(MIRROR)
    with zipfile.ZipFile(tmp_path / "tool.zip", "w") as archive:
        archive.writestr("__main__.py", MIRROR)
    plain = python(*command, cwd=tmp_path, stdin="typed")
    ours = python(*EXEC, *options, *command, cwd=tmp_path, stdin="typed")
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    note = "note: anygpu ran no session; --all also takes those for the CPU or CUDA\n"
    assert ours.stderr == plain.stderr + note * ("--report" in options)


def test_a_command_is_found_and_the_installations_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 'theirs'")
    folder, name = os.path.split(sys.executable)
    code = (
        "import importlib.util, sitecustomize; importlib.util.find_spec('onnxruntime');"
        "import onnxruntime as rt; print(sitecustomize.MARK, rt.get_available_providers()[0])"
    )
    path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
    search = os.pathsep.join([folder, os.environ["PATH"]])
    result = python(*EXEC, name, "-c", code, cwd=tmp_path, PYTHONPATH=path, PATH=search)
    assert result.stdout.split() == ["theirs", "DmlExecutionProvider"], result.stderr


def test_a_wrong_device_is_refused_before_the_program_starts(tmp_path):
    result = python(*EXEC, "--device", "voodoo", "-m", "this", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: unknown device 'voodoo'")


def test_directml_is_served_and_nothing_else(program):
    source = """
        from helpers import *
        offered = rt.get_available_providers()
        assert (offered[0], offered[-1], rt.get_device()) == (DML, CPU, "CPU-DML")
        assert CUDA not in offered

        session = open_with([(DML, {"device_id": 0, "arena_extend_strategy": "kSameAsRequested"})])
        assert on_gpu(session) and session.get_providers() == [DML, CPU]
        assert session.get_provider_options()[DML]["device_id"] == "0"
        check_memory(session, "dml", 0)
        session.set_providers([CPU])
        assert not on_gpu(session) and session.get_providers() == [CPU]
        session.set_providers([DML, CPU], [{"disable_metacommands": True}, {}])
        assert on_gpu(session) and list(session.get_provider_options()) == [DML, CPU]
        assert on_gpu(open_with(offered))
        assert not on_gpu(open_with()) and not on_gpu(open_with([CPU, DML]))

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            open_with([(DML, {"precison": "fp16"})])
        assert ["precison" in str(x.message) for x in caught] == [True]
    """
    result = program(source, *EXEC)
    assert (result.stdout, result.stderr) == ("", "")


def test_all_takes_the_cpu_and_cuda_under_their_own_names(program):
    source = """
        from helpers import *
        assert CUDA in rt.get_available_providers() and rt.get_device() == "GPU"
        early = rt.OrtValue.ortvalue_from_numpy(X, "cuda", 0)
        for asked in (None, [], [CPU], [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]):
            session = open_with(asked)
            assert on_gpu(session) and session.get_providers() == [CPU]
        session = open_with([(CUDA, {"device_id": 1, "cudnn_conv_algo_search": "DEFAULT"}), CPU])
        assert on_gpu(session) and session.get_providers() == [CUDA, CPU]
        assert session.get_provider_options()[CUDA]["device_id"] == "1"
        check_memory(session, "cuda", 1)
        np.testing.assert_array_equal(early.numpy(), X)

        options = rt.SessionOptions()
        options.optimized_model_filepath = "saved.onnx"
        assert on_gpu(open_with([CPU], options=options))
        assert options.optimized_model_filepath == "saved.onnx"
        assert on_gpu(rt.InferenceSession("saved.onnx"))

        import anygpu
        sessions = TALLY.sessions
        [y] = anygpu.Session("model.onnx", device="cpu").run({"x": X}).values()
        np.testing.assert_allclose(y, X * X + X, rtol=1e-6)
        assert TALLY.sessions == sessions
    """
    assert reported(program(source, *EXEC, "--all", "--report"))[0] == 7


def test_bindings_give_the_cpus_answers(program):
    source = """
        import ctypes, onnx
        from helpers import *
        from anygpu.onnx.registry import OPERATORS
        import anygpu.ort

        def parsed(graph):
            header = '<ir_version: 10, opset_import: ["": 18]> '
            return onnx.parser.parse_model(header + graph).SerializeToString()

        PAIR = parsed('''g (float[3] a, float[3] b) => (float[3] c, float[3] d) {
            c = Add(a, b) d = Identity(a) }''')

        def refilled(session):
            x, y, shape = X.copy(), np.zeros_like(X), [3]
            value, spaced = rt.OrtValue.ortvalue_from_numpy(x), np.repeat(X, 2)
            binding = session.io_binding()
            binding.bind_output("y", "cpu", 0, np.float32, [3], y.ctypes.data)
            for bind in (
                lambda: binding.bind_cpu_input("x", arr_on_cpu=x),
                lambda: binding.bind_cpu_input("x", spaced[::2]),
                lambda: binding.bind_ortvalue_input(name="x", ortvalue=value),
                lambda: binding.bind_input("x", "cpu", 0, np.float32, shape, x.ctypes.data),
                lambda: binding.bind_cpu_input("x", y),
            ):
                bind()
                shape[0] = 2
                for step in range(3):
                    x += 1
                    spaced += 1
                    if step == 2:
                        value.update_inplace(X / 8)
                    session.run_with_iobinding(binding)
                    yield y.copy()
                shape[0] = 3
            binding.clear_binding_inputs()
            try:
                session.run_with_iobinding(binding)
            except RuntimeError:
                yield X

        def fed_back(session):
            values = [rt.OrtValue.ortvalue_from_numpy(X + n) for n in range(4)]
            bindings = session.io_binding(), session.io_binding()
            for binding, order in zip(bindings, (values, values[::-1])):
                binding.bind_ortvalue_input("a", order[0])
                binding.bind_ortvalue_input("b", order[1])
                binding.bind_ortvalue_output("c", order[2])
                binding.bind_ortvalue_output("d", order[3])
            for binding in bindings * 3:
                session.run_with_iobinding(binding)
                yield from (value.numpy().copy() for value in values)

        def chained(session):
            x, first, second = X.copy(), session.io_binding(), session.io_binding()
            first.bind_cpu_input("x", x)
            first.bind_output("y")
            second.bind_output("y")
            session.run_with_iobinding(first)
            second.bind_ortvalue_input("x", first.get_outputs()[0])
            for _ in range(3):
                x += 1
                session.run_with_iobinding(first)
                session.run_with_iobinding(second)
                yield second.copy_outputs_to_cpu()[0].copy()
            [y] = session.run_with_ort_values(["y"], {"x": second.get_outputs()[0]})
            assert y.device_name() == "cpu"
            yield np.array((ctypes.c_float * 3).from_address(y.data_ptr()))

        def answers(providers):
            for habit in (refilled, chained, fed_back):
                model = PAIR if habit is fed_back else "model.onnx"
                yield from habit(rt.InferenceSession(model, providers=providers))

        expected = list(answers([CPU]))
        anygpu.ort.intercept(all=True)
        for providers in ([CPU], [DML]):
            before = TALLY.dispatches
            np.testing.assert_allclose(list(answers(providers)), expected, rtol=1e-5)
            assert TALLY.dispatches >= before + 29

        # A value on the device is also current for a node that we leave to the CPU.
        del OPERATORS["", "Mul"], OPERATORS["", "Add"]
        warnings.simplefilter("ignore")
        session, value = open_with([CUDA]), rt.OrtValue.ortvalue_from_numpy(X * 0, "cuda")
        binding = session.io_binding()
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("y")
        value.update_inplace(X)
        session.run_with_iobinding(binding)
        np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], X * X + X, rtol=1e-6)
    """
    program(source)


def test_terminate_ends_a_loop_and_keeps_the_gpu(program):
    source = """
        import threading, onnx
        from helpers import *
        loop = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 18]>
            g (float[3] x, int64 n) => (float[3] y) {
                y = Loop(n, , x) <body = b (int64 i, bool c, float[3] a) => (bool d, float[3] e) {
                    d = Identity(c) e = Neg(a) }> }''')
        session = rt.InferenceSession(loop.SerializeToString(), providers=[DML])
        settings = rt.RunOptions()
        threading.Timer(0.5, setattr, (settings, "terminate", True)).start()
        try:
            session.run(None, {"x": X, "n": np.array(10**7)}, settings)
        except Exception as error:
            print(error)
        before = TALLY.runs
        assert (session.run(None, {"x": X, "n": np.array(3)})[0] == -X).all()
        assert TALLY.runs == before + 1 and session.get_providers()[0] == DML
    """
    assert "Exiting due to terminate flag being set to true" in program(source, *EXEC).stdout


def test_our_options_are_defaults(program):
    source = """
        from helpers import *
        import onnx
        weights = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["": 18]> '
            "test (float[64, 64] x) => (float[64, 64] y) { y = MatMul(x, w) }"
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))

        def error(options):
            session = rt.InferenceSession(model.SerializeToString(), providers=[(DML, options)])
            return abs(session.run(None, {"x": weights})[0] - weights @ weights).max()

        assert error({"precision": "model"}) < 1e-4 < error({"device_id": 0}) < 0.1
    """
    flags = "--report", "--device", "vulkan", "--precision", "fp16"
    assert reported(program(source, *EXEC, *flags, ANYGPU_DEVICE=""))[0] == 2


def test_running_out_of_memory_says_so(program):
    source = """
        from helpers import *
        from anygpu.backends.vulkan.memory import Allocator

        session, allocate = open_with([DML]), Allocator.allocate
        Allocator.allocate = lambda self, size, kind, **_: allocate(self, 1 << 50, kind)
        try:
            on_gpu(session)
        except Exception as error:
            print(error)
        Allocator.allocate = allocate
        assert on_gpu(session) and session.get_providers() == [DML, CPU]
    """
    assert "out of memory" in program(source, *EXEC).stdout


def test_intercept_reaches_what_was_imported_before_it_and_children(program):
    source = """
        import subprocess, sys
        from helpers import *
        from onnxruntime import InferenceSession, get_available_providers
        import anygpu.ort

        class Mine(InferenceSession):
            def __init__(self, providers):
                super().__init__("model.onnx", providers=providers)

        anygpu.ort.register()
        assert DML not in get_available_providers()
        anygpu.ort.intercept()
        assert get_available_providers()[0] == DML and rt.InferenceSession is InferenceSession
        assert on_gpu(Mine([DML])) and not on_gpu(Mine([CPU]))
        anygpu.ort.intercept(all=True)
        anygpu.ort.intercept()
        assert on_gpu(Mine([CPU]))
        subprocess.run([sys.executable, "-c", "from helpers import *; print(on_gpu(open_with()))"])
    """
    assert program(source).stdout.split() == ["True"]


@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=posix_only)])
def test_a_pools_workers_are_served_and_counted(program, method):
    source = f"""
        import multiprocessing
        from helpers import *

        def work():
            return on_gpu(open_with([DML]))

        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                assert pool.apply(work)
            assert work()
    """
    assert reported(program(source, *EXEC, "--report")) == (2, 2)


@posix_only
def test_a_child_forked_from_a_user_of_the_gpu_runs_on_the_cpu(program):
    source = """
        import multiprocessing
        from helpers import *
        warnings.simplefilter("default")

        def work():
            return on_gpu(session), on_gpu(open_with([DML])), session.get_providers()

        session = open_with([DML])
        assert on_gpu(session)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(work).get(60) == (False, False, [CPU])
        assert on_gpu(session)
    """
    result = program(source, *EXEC, "--report")
    assert "forked" in result.stderr and reported(result) == (1, 2)


@posix_only
@pytest.mark.parametrize("options", [(), ("--report",)])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_and_is_seen_to_end_it(tmp_path, options, number):
    (tmp_path / "wait.py").write_text(
        "import signal, time; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "print('ready', flush=True); time.sleep(60)"
    )
    command = [sys.executable, *EXEC, *options, tmp_path / "wait.py"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, text=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        _, errors = process.communicate(timeout=30)
    assert process.returncode == -number
    assert errors.count("KeyboardInterrupt") == (number == signal.SIGINT)


def test_windows_mls_habits(program):
    source = """
    from helpers import *

    def options(choose):
        choose(settings := rt.SessionOptions())
        return settings

    def by_policy(policy):
        return options(lambda x: x.set_provider_selection_policy(policy))

    policies = rt.OrtExecutionProviderDevicePolicy
    assert on_gpu(open_with(options=by_policy(policies.PREFER_GPU)))
    assert on_gpu(open_with(options=by_policy(policies.MAX_PERFORMANCE)))
    assert not on_gpu(open_with(options=by_policy(policies.PREFER_CPU)))

    devices = [x for x in rt.get_ep_devices() if x.ep_name == DML]
    assert devices[0].device.type == rt.OrtHardwareDeviceType.GPU
    hint = {"enable_graph_capture": "1"}
    chosen = options(lambda x: x.add_provider_for_devices(devices[:1], hint))
    assert on_gpu(open_with(options=chosen))
    assert on_gpu(open_with(options=options(lambda x: x.add_provider(DML, {}))))

    rt.ModelCompiler(by_policy(policies.PREFER_GPU), "model.onnx").compile_to_file("compiled.onnx")
    assert on_gpu(rt.InferenceSession("compiled.onnx", by_policy(policies.PREFER_GPU)))
    assert on_gpu(rt.InferenceSession("compiled.onnx", providers=[DML]))
    """
    program(source, *EXEC)


def test_directmls_distributions_are_found(program):
    source = """
    import importlib.util, sysconfig
    from importlib import metadata

    assert metadata.version("onnxruntime-directml") == metadata.version("onnxruntime")
    assert [x.name for x in metadata.distributions()].count("onnxruntime-directml") == 1
    if importlib.util.find_spec("torch"):
        assert metadata.distribution("torch_directml").version
    really = metadata.distributions(path=[sysconfig.get_path("purelib")])
    assert "onnxruntime-directml" not in [x.name for x in really]
    """
    program(source, *EXEC)
