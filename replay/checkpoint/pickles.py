"""Reading pickles without running code from them, or taking memory on their word."""

import array
import collections
import datetime
import decimal
import fractions
import importlib
import io
import math
import pathlib
import pickle
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import numpy as np


class ForbiddenNameError(pickle.UnpicklingError):
    """A pickle names a class or function that is not among those allowed."""


class SavedSumTree:
    """Stands in for a pickled `SumTree`, whichever module it came from."""

    nodes: Any
    max_recorded_priority: Any


def _empty_array(*_: Any) -> np.ndarray:
    return np.empty(0, np.uint8)


def _dtype(code: Any, *_: Any) -> np.dtype:
    """`code` is a string, or for bfloat16 and its kin their class."""
    if isinstance(code, type) and issubclass(code, np.generic) and np.dtype(code).isbuiltin == 2:
        return np.dtype(code)
    dtype = np.dtype(code, copy=True) if isinstance(code, str) else None  # type: ignore[call-overload]
    if dtype is None or dtype.kind not in "biufcSUO":
        raise pickle.UnpicklingError(f"numpy's dtype {code!r} is not allowed")
    return dtype


def _scalar(dtype: np.dtype, data: Any) -> Any:
    return _array_from(data, dtype, (), "C")[()]


def _checked_data(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """An array's content: its bytes or, if it is of objects, a list of them."""
    data = data.encode("latin1") if isinstance(data, str) else data
    kind = list if dtype.hasobject else bytes | bytearray
    if not isinstance(data, kind) or not isinstance(shape, tuple):
        raise pickle.UnpicklingError("an array's data is malformed")
    if math.prod(shape) * (1 if dtype.hasobject else dtype.itemsize) != len(data):
        raise pickle.UnpicklingError(f"an array declares shape {shape}, but holds {len(data)}")
    return data


def _array_from(data: Any, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    if not isinstance(dtype, np.dtype) or dtype.hasobject:
        raise pickle.UnpicklingError("an array's dtype is malformed")
    return np.ndarray(shape, dtype, _checked_data(data, dtype, shape), order=order).copy()


def _new_object(cls: Any, *_: Any) -> Any:
    return object.__new__(cls)


def _latin1(text: str, _: str) -> bytes:
    return text.encode("latin1")


# Classes whose objects start empty, and are then given their attributes.
_WITH_ATTRIBUTES = (
    *(SavedSumTree, types.SimpleNamespace, collections.OrderedDict),
    *(collections.ChainMap, collections.UserDict, collections.UserList),
)
# The classes that a pickle may name, each with what it may be called on. That is only data which
# is already in memory: `bytearray(10**12)` and `set(range(10**12))` are refused.
_ARGUMENTS: dict[type, Any] = {
    **dict.fromkeys((object, bool, int, float, str, bytes, list, tuple, dict), ()),
    **dict.fromkeys((np.ndarray, np.dtype, array.array, *_WITH_ATTRIBUTES), ()),
    **dict.fromkeys((set, frozenset, collections.OrderedDict), list | tuple),
    **dict.fromkeys((range, fractions.Fraction, datetime.timedelta), int),
    **dict.fromkeys((datetime.date, datetime.time, datetime.datetime), bytes | datetime.timezone),
    **dict.fromkeys((pathlib.PurePosixPath, pathlib.PureWindowsPath, type(pathlib.Path())), str),
    bytearray: bytes | str,
    complex: float,
    slice: object,
    collections.Counter: dict,
    collections.defaultdict: type,
    collections.deque: list | tuple | int | None,
    datetime.timezone: datetime.timedelta | str,
    decimal.Decimal: str,
}

# What each name in a pickle stands for. Functions are replaced by ones that check their input.
_NAMES: dict[tuple[str, str], Any] = {(cls.__module__, cls.__name__): cls for cls in _ARGUMENTS}
_NAMES |= {("__builtin__", cls.__name__): cls for cls in (object, complex, set, frozenset)}
_NAMES["_codecs", "encode"] = _latin1
_NAMES["array", "_array_reconstructor"] = array._array_reconstructor  # type: ignore[attr-defined]
for _core in ("numpy.core", "numpy._core"):
    _NAMES[f"{_core}.multiarray", "_reconstruct"] = _empty_array
    _NAMES[f"{_core}.multiarray", "scalar"] = _scalar
    _NAMES[f"{_core}.numeric", "_frombuffer"] = _array_from
for _module in ("copy_reg", "copyreg"):
    _NAMES[_module, "_reconstructor"] = _new_object

_SUM_TREES = dict.fromkeys(
    [
        ("replay.sum_tree", "SumTree"),
        ("dopamine.replay_memory.sum_tree", "SumTree"),
        ("dopamine.tf.replay_memory.sum_tree", "SumTree"),
        ("dopamine.labs.atari_100k.replay_memory.deterministic_sum_tree", "DeterministicSumTree"),
    ],
    SavedSumTree,
)
# The methods that the unpickler calls on an object, which no attribute may replace.
_HOOKS = "__setstate__", "append", "extend", "add"


class _Unpickler(pickle._Unpickler):
    """The pure-Python one, because only there can calls and the setting of state be checked."""

    stack: list[Any]
    read: Callable[[int], bytes]
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, data: bytes, like: Any, names: dict[tuple[str, str], Any]) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        cls = type(like)
        general = cls in _ARGUMENTS or cls.__module__.partition(".")[0] in ("builtins", "numpy")
        self._own = [] if general or isinstance(like, type | np.generic) else [cls]
        self._names = names | {(cls.__module__, cls.__qualname__): cls for cls in self._own}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._names:
            return self._names[module, name]
        if module in ("numpy", "ml_dtypes"):  # Their scalar types, such as float32 and bfloat16.
            found = vars(importlib.import_module(module)).get(name)
            if isinstance(found, type) and issubclass(found, np.generic):
                return found
        raise ForbiddenNameError(f"it names {module}.{name}, which loading does not allow")

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError("it uses the extension registry")

    def _check_call(self, callee: Any, arguments: Any) -> None:
        if not isinstance(arguments, tuple):
            raise pickle.UnpicklingError("a call is malformed")
        if callee in self._own or isinstance(callee, types.FunctionType | types.BuiltinMethodType):
            return  # The only functions within reach are those of `_NAMES`.
        allowed = _ARGUMENTS.get(callee)
        if allowed is None or not all(isinstance(argument, allowed) for argument in arguments):
            raise pickle.UnpicklingError(f"it calls {callee!r} in a way that is not allowed")

    def _instantiate(self, callee: Any, arguments: list[Any]) -> None:
        self._check_call(callee, tuple(arguments))
        super()._instantiate(callee, arguments)  # type: ignore[misc]

    def _reduce(self) -> None:
        if self.stack[-2] is np.dtype:
            self.stack[-2] = _dtype
        self._check_call(*self.stack[-2:])
        super().load_reduce()  # type: ignore[misc]

    def _new(self) -> None:
        self._check_call(*self.stack[-2:])
        super().load_newobj()  # type: ignore[misc]

    def _new_with_keywords(self) -> None:
        if self.stack[-3] not in self._own:
            raise pickle.UnpicklingError("it calls a class with keywords")
        super().load_newobj_ex()  # type: ignore[misc]

    def _build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, np.dtype):  # numpy would take a size and flags on trust.
            if state[1] not in ("<", ">", "|", "="):
                raise pickle.UnpicklingError("a dtype is malformed")
            if target.isbuiltin == 2:  # The whole process shares this one, and it is complete.
                self.stack.pop()
                return
            self.stack[-1] = target.newbyteorder(state[1]).__reduce__()[2]
        elif isinstance(target, np.ndarray):
            _, shape, dtype, fortran_order, data = state
            if not isinstance(dtype, np.dtype) or target.size:
                raise pickle.UnpicklingError("an array is malformed")
            self.stack[-1] = 1, shape, dtype, bool(fortran_order), _checked_data(data, dtype, shape)
        elif type(target) not in (*_WITH_ATTRIBUTES, *self._own):
            raise pickle.UnpicklingError(f"it sets the state of a {type(target).__name__}")
        super().load_build()  # type: ignore[misc]
        if any(callable(getattr(target, "__dict__", {}).get(name)) for name in _HOOKS):
            raise pickle.UnpicklingError(f"it replaces a method of a {type(target).__name__}")

    def _bytearray(self) -> None:
        """Reads before it allocates, as the other opcodes do."""
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    dispatch[pickle.REDUCE[0]] = _reduce
    dispatch[pickle.NEWOBJ[0]] = _new
    dispatch[pickle.NEWOBJ_EX[0]] = _new_with_keywords
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray


def loads(data: bytes, like: Any = None) -> Any:
    """A pickle's value. Beyond plain data, it may hold only objects of the class of `like`."""
    return _Unpickler(data, like, _NAMES | _SUM_TREES).load()


def dumps(value: Any) -> bytes:
    """A pickle that `loads(data, like=value)` reads. Raises TypeError if there is none."""
    try:
        data = pickle.dumps(value, protocol=4)
        _Unpickler(data, value, _NAMES).load()  # A sum tree's stand-in is not what was saved.
    except MemoryError:
        raise
    except Exception as error:  # A class's own pickling may raise anything.
        raise TypeError(
            f"this {type(value).__name__} could not be loaded again: {error}"
        ) from error
    return data


def dump_set(blocks: Iterable[np.ndarray]) -> Iterator[bytes]:
    """The pickle of a set of ints, in pieces, without making a Python object for each."""
    yield pickle.PROTO + b"\x04" + pickle.EMPTY_SET
    for numbers in blocks:
        records = np.empty(len(numbers), [("opcode", "S1"), ("size", "u1"), ("value", "<i8")])
        records["opcode"] = pickle.LONG1
        records["size"] = 8
        records["value"] = numbers
        yield pickle.MARK + records.tobytes() + pickle.ADDITEMS
    yield pickle.STOP
