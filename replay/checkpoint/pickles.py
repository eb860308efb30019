"""Reading pickles without running code from them, or taking memory on their word."""

import collections
import io
import math
import pickle
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np


class SavedSumTree:
    """Stands in for a pickled `SumTree`, whichever module it came from."""

    nodes: Any
    max_recorded_priority: Any


def _empty_array(*_: Any) -> np.ndarray:
    return np.empty(0, np.uint8)


def _dtype(code: Any, *_: Any) -> np.dtype:
    dtype = np.dtype(code, copy=True) if isinstance(code, str) else None  # type: ignore[call-overload]
    if dtype is None or dtype.kind not in "biufcSUO":
        raise pickle.UnpicklingError(f"dtype {code!r} is not allowed")
    return dtype


def _scalar(dtype: np.dtype, data: Any) -> Any:
    return _array_from(data, dtype, (), "C")[()]


def _checked_data(data: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    """An array's content: its bytes or, if it is of objects, a list of them."""
    data = data.encode("latin1") if isinstance(data, str) else data
    if not isinstance(data, list if dtype.hasobject else bytes | bytearray):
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


def _list_fed(cls: type) -> Any:
    """A container's constructor, for a list that is already in memory."""
    return lambda items=(), *rest: cls(items if isinstance(items, list | tuple) else None, *rest)


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _empty_array,
    ("numpy", "dtype"): _dtype,
    ("_codecs", "encode"): _latin1,
    ("collections", "OrderedDict"): _list_fed(collections.OrderedDict),
    ("collections", "deque"): _list_fed(collections.deque),
}
for _core in ("numpy.core", "numpy._core"):
    _ALLOWED[f"{_core}.multiarray", "_reconstruct"] = _empty_array
    _ALLOWED[f"{_core}.multiarray", "scalar"] = _scalar
    _ALLOWED[f"{_core}.numeric", "_frombuffer"] = _array_from
for _module in ("copy_reg", "copyreg"):
    _ALLOWED[_module, "_reconstructor"] = _new_object
for _module in ("__builtin__", "builtins"):
    _ALLOWED |= {(_module, cls.__name__): _list_fed(cls) for cls in (set, frozenset)}
    _ALLOWED |= {(_module, cls.__name__): cls for cls in (object, complex)}
for _module in ("dopamine.replay_memory", "dopamine.tf.replay_memory", "replay"):
    _ALLOWED[f"{_module}.sum_tree", "SumTree"] = SavedSumTree
_ALLOWED[
    "dopamine.labs.atari_100k.replay_memory.deterministic_sum_tree", "DeterministicSumTree"
] = SavedSumTree


class _Unpickler(pickle._Unpickler):
    """The pure-Python one, because only there can the setting of an object's state be checked."""

    stack: list[Any]
    read: Callable[[int], bytes]
    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)

    def __init__(self, data: bytes, classes: Iterable[type]) -> None:
        super().__init__(io.BytesIO(data), encoding="latin1")
        self._classes = {(cls.__module__, cls.__qualname__): cls for cls in classes}

    def find_class(self, module: str, name: str) -> Any:
        found = self._classes.get((module, name)) or _ALLOWED.get((module, name))
        if found is None:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which loading does not allow")
        return found

    def _build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, np.dtype):  # numpy would take a size and flags on trust.
            if state[1] not in ("<", ">", "|", "="):
                raise pickle.UnpicklingError("a dtype is malformed")
            self.stack[-1] = target.newbyteorder(state[1]).__reduce__()[2]
        elif isinstance(target, np.ndarray):
            _, shape, dtype, fortran_order, data = state
            if not isinstance(dtype, np.dtype) or target.size:
                raise pickle.UnpicklingError("an array is malformed")
            self.stack[-1] = 1, shape, dtype, bool(fortran_order), _checked_data(data, dtype, shape)
        elif type(target) not in (SavedSumTree, collections.OrderedDict, *self._classes.values()):
            raise pickle.UnpicklingError(f"it sets the state of a {type(target).__name__}")
        pickle._Unpickler.load_build(self)  # type: ignore[attr-defined]

    def _bytearray(self) -> None:
        """Reads before it allocates, as the other opcodes do."""
        self.stack.append(bytearray(self.read(int.from_bytes(self.read(8), "little"))))

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError("it uses the extension registry")

    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray


def loads(data: bytes, like: Any = None) -> Any:
    """A pickle's value. Beyond plain data, it may hold only objects of the class of `like`."""
    cls = type(like)
    own = cls.__module__.partition(".")[0] not in ("builtins", "numpy")
    own = own and _ALLOWED.get((cls.__module__, cls.__qualname__)) in (None, SavedSumTree)
    return _Unpickler(data, [cls] if own else []).load()


def dump_set(numbers: np.ndarray) -> bytes:
    """The pickle of a set of ints, written without making a Python object for each."""
    records = np.empty(len(numbers), [("opcode", "S1"), ("size", "u1"), ("value", "<i8")])
    records["opcode"], records["size"], records["value"] = pickle.LONG1, 8, numbers
    start = pickle.PROTO + b"\x04" + pickle.EMPTY_SET + pickle.MARK
    return start + records.tobytes() + pickle.ADDITEMS + pickle.STOP
