"""Calls Microsoft's validator of DXIL, dxil.dll, through its COM interface."""

import ctypes
import uuid
from ctypes import byref, c_int32, c_size_t, c_uint32, c_void_p

from tests.targets.compilers import dxc_library

_UTILITIES = "6245d6af-66e0-48fd-80b4-4d271796748c", "4605c4cb-2019-492a-ada4-65f20bb7d67f"
_VALIDATOR = "8ca3e215-f728-4cf3-8cdd-88af917587a1", "a6e82bd2-1fd7-4826-9811-2857e797f49a"
# Places in the tables of methods.
_RELEASE = 2
_CREATE_BLOB = 6
_VALIDATE = 3
_GET_STATUS, _GET_ERROR_BUFFER = 3, 5
_GET_BUFFER_POINTER, _GET_BUFFER_SIZE = 3, 4


def _call(instance, method, *arguments, result=c_int32):
    table = ctypes.cast(instance, ctypes.POINTER(ctypes.POINTER(c_void_p))).contents
    signature = ctypes.CFUNCTYPE(result, c_void_p, *map(type, arguments))
    return signature(table[method])(instance, *arguments)


def _made(instance, method, *arguments):
    made = c_void_p()
    assert _call(instance, method, *arguments, ctypes.pointer(made)) >= 0
    return made


def _create(library, names):
    instance, identifiers = c_void_p(), (uuid.UUID(name).bytes_le for name in names)
    assert dxc_library(library).DxcCreateInstance(*identifiers, byref(instance)) >= 0
    return instance


def complaint(container):
    """What the validator has against a container, or None if it accepts it."""
    utilities, validator = _create("dxcompiler.dll", _UTILITIES), _create("dxil.dll", _VALIDATOR)
    content = ctypes.c_char_p(container), c_uint32(len(container)), c_uint32(0)
    blob = _made(utilities, _CREATE_BLOB, *content)
    outcome, status = _made(validator, _VALIDATE, blob, c_uint32(0)), c_int32()
    _call(outcome, _GET_STATUS, ctypes.pointer(status))
    text = None
    if status.value < 0:
        errors = _made(outcome, _GET_ERROR_BUFFER)
        start = _call(errors, _GET_BUFFER_POINTER, result=c_void_p)
        size = _call(errors, _GET_BUFFER_SIZE, result=c_size_t)
        text = ctypes.string_at(start, size).decode(errors="replace")
        _call(errors, _RELEASE)
    for instance in (outcome, blob, validator, utilities):
        _call(instance, _RELEASE)
    return text
