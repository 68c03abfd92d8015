"""Branches on a size of 0 or 1.

Export reasons as if every dynamic size were at least 2. So it settles `x.size(0) == 1` without
recording a condition, and its program then takes the example's branch for a size of 1 too.
"""

import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from jnd.porting._example import Example, agree

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SYMBOLIC = (torch.SymInt, torch.SymFloat)
# Their tests choose fast paths, so one comparison of results can stand for an export.
_LIBRARIES = ("transformers", "diffusers", "timm", "torchvision")
_SQUEEZES = (torch.squeeze, torch.Tensor.squeeze, torch.Tensor.squeeze_)


class _Test(NamedTuple):
    compare: Callable[[Any, Any], Any]
    size: Any
    other: Any
    package: str = ""


class SizeTests(torch.overrides.TorchFunctionMode):
    """Notes each comparison of sizes that a module's own code makes while it is exported."""

    def __init__(self) -> None:
        super().__init__()
        self._tests: list[_Test] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The context in which to call the module."""
        with contextlib.ExitStack() as stack:
            for kind, name in itertools.product(_SYMBOLIC, (*_COMPARISONS, "bool")):
                noting = self._noting(
                    getattr(kind, f"__{name}__"), getattr(operator, name, operator.ne)
                )
                stack.enter_context(mock.patch.object(kind, f"__{name}__", noting))
            with self:
                yield

    def _noting(self, method: Callable[..., Any], test: Any) -> Callable[..., Any]:
        def noting(size: Any, *other: Any) -> Any:
            package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
            against = other[0] if other else 0
            if package != "torch" and isinstance(against, (*_SYMBOLIC, int, float)):
                self._tests.append(_Test(test, size, against, package))
            return method(size, *other)

        return noting

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            func in _SQUEEZES and args and args[0].ndim
        ):  # The rank of its result depends on the sizes.
            dims = args[1:] or tuple(kwargs.values()) or (range(args[0].ndim),)
            for dim in dims if isinstance(dims[0], int) else dims[0]:
                self._tests.append(_Test(operator.eq, args[0].shape[dim], 1))
        return func(*args, **kwargs)

    def branches(self, example: Example, training: bool, program: Any) -> "Branches":
        """What the tests mean for the `program` that was exported from `example`."""
        given = program.graph_signature.user_inputs
        inputs = [node.meta["val"] for node in program.graph.nodes if node.name in given]
        shapes = [list(map(_expression, x.shape)) for x in inputs if torch.is_tensor(x)]
        hints = {
            size: n
            for shape, x in zip(shapes, example.tensors(), strict=True)
            for size, n in zip(shape, x.shape, strict=True)
            if getattr(size, "is_symbol", False)
        }

        def with_ones(*symbols: Any) -> Example:
            point = hints | dict.fromkeys(symbols, 1)
            sizes = ([int(_value(size, point)) for size in shape] for shape in shapes)
            return example.mapped(lambda x: x[tuple(map(slice, next(sizes)))])

        smallest = _smallest(self._tests, hints)
        own = _smallest([test for test in self._tests if test.package not in _LIBRARIES], hints)
        doubtful = [symbol for symbol in hints if smallest.get(symbol) == 2 != own.get(symbol)]
        # Sizes that are equal in the example, as those of ids and of their mask, shrink together.
        sizes = sorted({hints[symbol] for symbol in doubtful})
        subsets = (s for n, _ in enumerate(sizes, 1) for s in itertools.combinations(sizes, n))
        probes = [with_ones(*(s for s in hints if hints[s] in subset)) for subset in subsets]
        if probes and _agrees(program, training, probes):
            smallest |= dict.fromkeys(doubtful, 1)
        return Branches(
            tuple(sorted((str(symbol), n) for symbol, n in smallest.items())),
            [with_ones(symbol) for symbol in hints if smallest.get(symbol) == 2],
        )


class Branches(NamedTuple):
    """Where a module branches.

    Attributes:
        smallest: The names of symbols, each with the size below which it does.
        examples: For each of those where that is 2, the example with a size of 1.
    """

    smallest: tuple[tuple[str, int], ...]
    examples: list[Example]


def _smallest(tests: list[_Test], hints: dict[Any, int]) -> dict[Any, int]:
    """For each symbol that has one, the size below which some test has another outcome."""
    found: dict[Any, int] = {}
    for compare, *sides in {(t.compare, _expression(t.size), _expression(t.other)) for t in tests}:
        symbols = {symbol for side in sides for symbol in getattr(side, "free_symbols", ())}
        if not symbols <= hints.keys():  # It depends on values, and is checked in the program.
            continue
        usual = _outcome(compare, sides, hints)
        for sizes in itertools.product(*({1, 2, hints[symbol]} for symbol in symbols)):
            point = dict(zip(symbols, sizes, strict=True))
            for symbol, n in point.items():
                here, below = (_outcome(compare, sides, point | {symbol: m}) for m in (n, n - 1))
                if n <= 2 and here == usual != below:
                    found[symbol] = max(found.get(symbol, 0), n)
    return found


def _agrees(program: Any, training: bool, examples: list[Example]) -> bool:
    exported, module = program.module(), examples[0].fresh_module(training)
    for example in examples:
        expected = None
        try:
            expected = example.run(module)
            if not agree(example.run(exported)[: len(expected)], expected, 1e-3):
                return False
        except Exception:
            if expected is not None:  # Or else the module itself does not take these sizes.
                return False
    return True


def _outcome(compare: Callable[..., Any], sides: list[Any], point: dict[Any, int]) -> bool | None:
    try:
        return bool(compare(*(float(_value(side, point)) for side in sides)))
    except (ArithmeticError, AssertionError, TypeError):
        return None


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, _SYMBOLIC) else size


def _value(size: Any, point: dict[Any, int]) -> Any:
    return size if isinstance(size, int | float) else size.xreplace(point)
