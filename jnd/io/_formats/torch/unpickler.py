"""A pickle interpreter that imports nothing, and calls nothing but the builders it is given.

`pickle.Unpickler` with a restricted `find_class` is not enough: it still sets attributes on what it
is handed, allocates what a length field asks for, and hashes keys of any depth.
"""

import pickletools
from collections.abc import Callable, Mapping
from io import BytesIO
from typing import IO, Any, TypeAlias, cast

from jnd.io._base.byte_reader import Source
from jnd.io._base.errors import LoadError, cut_off, parsing
from jnd.io._base.lazy_array import Stored
from jnd.io._base.limits import Limits, check_limit
from jnd.io._base.nested_containers import RECORDS
from jnd.io._base.placeholder import Placeholder

# Takes the unpickler and then the file's arguments. Returns NotImplemented to get a placeholder.
Builder: TypeAlias = Callable[..., Any]

# The opcodes whose argument is itself the value.
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINUNICODE"),
    *("BINBYTES", "BINBYTES8", "SHORT_BINBYTES", "BYTEARRAY8"),
}
_FRESH: dict[str, Callable[[], Any]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
    "EMPTY_SET": set,
}
# Python 2 and NumPy 1 had other names for these modules.
_RENAMED = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "pathlib._local": "pathlib",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
}
_CHARACTERS_AN_ENTRY = 16  # Copying text is cheaper than copying containers.


class Unpickler:
    """Reads pickles into plain data, `Placeholder`s and whatever its builders return.

    Args:
        source: The file, for its limits.
        builders: The allow-list: what to do in place of calling each dotted name.
        persistent: Turns a persistent id into an object.
    """

    def __init__(
        self, source: Source, builders: Mapping[str, Builder], persistent: Callable[[Any], Any]
    ) -> None:
        self.limits: Limits = source.limits
        self._source, self._builders, self._persistent = source, builders, persistent
        self._copied = 0
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def loads(self, data: bytes) -> Any:
        """The object of the pickle `data`."""
        return self.load(BytesIO(data), len(data))

    def load(self, file: IO[bytes], size: int) -> Any:
        """The object of the next pickle in a file of `size` bytes."""
        self._stack, self._outer, self._memo = [], [], {}
        with parsing("the checkpoint's pickle"):
            for opcode, argument, _ in pickletools.genops(cast(IO[bytes], _Bounded(file, size))):
                if opcode.name in _LITERALS:
                    self._stack.append(argument)
                else:
                    self._step(opcode.name, argument)
            return self._stack.pop()

    def call(self, callee: Any, args: Any) -> Any:
        """What stands for `callee(*args)`."""
        scripted = isinstance(callee, Placeholder) and callee.name.startswith("__torch__.")
        if scripted and isinstance(args, int | float | str):
            return args  # A member of an enumeration, which its value stands for.
        if not isinstance(callee, Placeholder) or not isinstance(args, tuple):
            raise LoadError("it is damaged: its pickle calls something that is not a class")
        if callee.args is not None:  # The result of an earlier call, such as a bound method.
            return Placeholder(callee.name, (callee, *args))
        if builder := self._builders.get(callee.name):
            self.charge(args)
            if (built := builder(self, *args)) is not NotImplemented:
                return built
        return Placeholder(callee.name, args)

    def charge(self, values: tuple[Any, ...]) -> None:
        """Count values that are about to be copied; the memo can repeat one without end."""
        for value in values:
            if isinstance(value, str | bytes | bytearray):
                self._copied += len(value) // _CHARACTERS_AN_ENTRY
            elif isinstance(value, list | tuple | dict):
                self._copied += len(value)
        self._source.check_work(self._copied)

    def key(self, value: Any, depth: int = 1) -> Any:
        """`value` as a dict key or set element, once it is known to be quick to hash."""
        if isinstance(value, tuple):
            check_limit(self.limits, "nesting", depth, "the nesting of a key reaches depth")
            self.charge((value,))
            return tuple([self.key(part, depth + 1) for part in value])
        # A pickled optimiser keys its state by tensor, and an NDArray has no hash.
        return Placeholder("torch.Tensor", ()) if isinstance(value, Stored) else value

    def _step(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "MARK":
                self._outer.append(stack)
                self._stack = []
            case "APPEND":
                self._fill("APPENDS", self._pop(1))
            case "SETITEM":
                self._fill("SETITEMS", self._pop(2))
            case "APPENDS" | "SETITEMS" | "ADDITEMS":
                self._fill(opcode, self._pop_to_mark())
            case "BUILD":
                self._set_state(stack.pop())
            case "POP" if stack:
                stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                made = self._make(opcode, argument)
                self._stack.append(made)

    def _make(self, opcode: str, argument: Any) -> Any:
        """The object that an opcode pushes."""
        match opcode:
            case _ if opcode in _FRESH:
                return _FRESH[opcode]()
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "REDUCE" | "NEWOBJ":
                return self.call(*self._pop(2))
            case "BINPERSID":
                return self._persistent(self._stack.pop())
            case "GLOBAL":
                return _reference(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _reference(*self._pop(2))
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                return _python2_string(argument.encode("latin-1"))
            case "LIST":
                return self._pop_to_mark()
            case "DICT":
                return self._pairs(self._pop_to_mark())
            case "FROZENSET":
                return frozenset(map(self.key, self._pop_to_mark()))
            case "NEWOBJ_EX":
                callee, args, keywords = self._pop(3)
                self.charge((args,))
                return Placeholder(callee.name, (*args, keywords))
            case "INST":
                return self.call(_reference(*argument.split(" ", 1)), tuple(self._pop_to_mark()))
            case "OBJ":
                callee, *args = self._pop_to_mark()
                return self.call(callee, tuple(args))
            case "DUP":
                return self._stack[-1]
        raise LoadError(
            f"it is damaged: its pickle has the opcode {opcode}, which torch never uses"
        )

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        marked, self._stack = self._stack, self._outer.pop()
        return marked

    def _pairs(self, flat: list[Any]) -> dict[Any, Any]:
        return dict(zip(map(self.key, flat[::2]), flat[1::2], strict=True))

    def _fill(self, opcode: str, items: list[Any]) -> None:
        target = self._stack[-1]
        if isinstance(target, Placeholder):
            target = target.entries if opcode == "SETITEMS" else target.elements
        # Each of these refuses a target of another type.
        if opcode == "SETITEMS":
            dict.update(target, self._pairs(items))
        elif opcode == "APPENDS":
            list.extend(target, items)
        else:
            set.update(target, map(self.key, items))

    def _set_state(self, state: Any) -> None:
        target = self._stack[-1]
        if isinstance(target, Placeholder):
            target.state = state
        elif isinstance(target, RECORDS):
            self.charge((state,))
            vars(target).update(state)
        elif not isinstance(target, dict):  # A state dict's only attribute is torch's bookkeeping.
            raise LoadError(
                f"it is damaged: its pickle sets the state of a {type(target).__name__}"
            )


class _Bounded:
    """A file that checks a long read before allocating for it."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._size = file, size
        self.readline = file.readline

    def read(self, count: int) -> bytes:
        if count > 255 and count > (left := self._size - self._file.tell()):
            raise cut_off("a value in its pickle", count, left)
        return self._file.read(count)


def _reference(module: Any, name: Any) -> Placeholder:
    if not isinstance(module, str) or not isinstance(name, str) or len(module) + len(name) > 1000:
        raise LoadError("it is damaged: its pickle has no proper name for a class")
    return Placeholder(f"{_RENAMED.get(module, module)}.{name}")


def _python2_string(data: bytes) -> str | bytes:
    """Python 2 had one type for both text and bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
