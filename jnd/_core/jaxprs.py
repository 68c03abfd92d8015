"""Running a traced program again, with rules of one's own for some of its primitives."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, jaxpr_as_fun

from jnd._core.dtypes import enable_x64

# The lengths of the scans around an equation. None is for a branch, a `while` or a custom rule.
Loops: TypeAlias = tuple[int | None, ...]
# Called as `rule(equation, inputs, note, loops)`, it gives the equation's outputs and the new note.
Rule: TypeAlias = Callable[[JaxprEqn, list[Any], Any, Loops], tuple[Sequence[Any], Any]]


class Body(NamedTuple):
    """A jaxpr without the values of its constants, which are its first inputs."""

    inputs: list[Any]
    equations: list[JaxprEqn]
    outputs: list[Any]


def opened(program: Any) -> tuple[Body, list[Any]]:
    """The body and the constants of a jaxpr, closed or not."""
    jaxpr = getattr(program, "jaxpr", program)
    body = Body([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
    return body, list(getattr(program, "consts", ()))


def is_jaxpr(value: Any) -> bool:
    """Whether `value` is a jaxpr, closed or not."""
    return isinstance(value, Jaxpr | ClosedJaxpr)


def inner_jaxprs(equation: JaxprEqn) -> Iterator[Any]:
    """The jaxprs among the equation's parameters."""
    for value in equation.params.values():
        yield from filter(is_jaxpr, value if isinstance(value, tuple) else (value,))


def all_equations(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """These equations and all that are inside them. A jaxpr that is used again comes once."""
    seen, waiting = set(), [equations]
    while waiting:
        for equation in waiting.pop():
            yield equation
            for inner in inner_jaxprs(equation):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    waiting.append(inner.eqns)


def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """How many of a scan's operands, or of its results, have the same rank inside it.

    JAX's versions count its constants and what it carries in different ways.
    """
    ranks = ([len(getattr(x, "shape", ())) for x in each] for each in (outer, inner))
    return sum(a == b for a, b in zip(*ranks, strict=True))


def applied(equation: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of one equation."""
    given = zip(equation.invars, inputs, strict=True)
    return _evaluated([equation], {var: x for var, x in given if not isinstance(var, Literal)})


def _evaluated(equations: list[JaxprEqn], values: Mapping[Any, Any]) -> list[Any]:
    """All the outputs of these equations, whose other inputs are in `values`."""
    read = (var for each in equations for var in each.invars if not isinstance(var, Literal))
    inputs = [var for var in dict.fromkeys(read) if var in values]
    empty = _empty_program()
    alone = empty.jaxpr.replace(
        invars=inputs,
        outvars=[var for each in equations for var in each.outvars],
        eqns=equations,
        effects=set().union(*(each.effects for each in equations)),
    )
    return list(jaxpr_as_fun(empty.replace(jaxpr=alone))(*map(values.get, inputs)))


@functools.cache
def _empty_program() -> Any:
    return jax.make_jaxpr(lambda: None)()


class Replay:
    """Runs jaxprs with `rules` in place of some primitives, and passes a note from rule to rule.

    The note is a pytree of arrays, whose structure may change only where `loops` is empty. It gets
    out of every transform but a `shard_map`, and a `while_loop` whose end differs along a `vmap`.
    The equations that `skips` picks are run as they are.
    """

    def __init__(
        self, rules: Mapping[Primitive, Rule], skips: Callable[[JaxprEqn], bool] = lambda _: False
    ) -> None:
        self._rules, self._skips = rules, skips
        self._has_rules: dict[int, bool] = {}

    def run(
        self, body: Body, inputs: Sequence[Any], note: Any, loops: Loops = ()
    ) -> tuple[list[Any], Any]:
        """The outputs of `body`, and the last note."""
        values = dict(zip(body.inputs, inputs, strict=True))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else values[var]

        for rule, group in itertools.groupby(body.equations, self._rule_for):
            equations = list(group)
            if rule is None:
                written = (var for equation in equations for var in equation.outvars)
                values.update(zip(written, _evaluated(equations, values), strict=True))
                continue
            for equation in equations:
                results, note = rule(equation, list(map(read, equation.invars)), note, loops)
                values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, body.outputs)), note

    def _rule_for(self, equation: JaxprEqn) -> Rule | None:
        if not self._is_affected(equation) or self._skips(equation):
            return None
        primitive = equation.primitive
        return self._rules.get(primitive) or getattr(self, f"_{primitive.name}", None)

    def _is_affected(self, equation: JaxprEqn) -> bool:
        for inner in inner_jaxprs(equation):
            if id(inner) not in self._has_rules:
                self._has_rules[id(inner)] = any(map(self._is_affected, inner.eqns))
            if self._has_rules[id(inner)]:
                return True
        return equation.primitive in self._rules

    def _call(self, jaxpr: Any, inputs: Sequence[Any], note: Any, loops: Loops) -> Any:
        body, constants = opened(jaxpr)
        return self.run(body, [*constants, *inputs], note, loops)

    # The methods below are found by the names of their primitives.

    def _jit(self, equation: JaxprEqn, inputs: list[Any], note: Any, loops: Loops) -> Any:
        return self._call(next(inner_jaxprs(equation)), inputs, note, loops)

    _closed_call = _eval_jaxpr = _jit

    def _jnd_with_int64(
        self, equation: JaxprEqn, inputs: list[Any], note: Any, loops: Loops
    ) -> Any:
        # A saved model's steps on int64, which must stay inside this primitive.
        body, _ = opened(equation.params["jaxpr"])  # Its constants are the equation's inputs.
        call = functools.partial(self.run, body, inputs, note, loops)
        with enable_x64(True):
            closed, shapes = jax.make_jaxpr(call, return_shape=True)()
            results = equation.primitive.bind(*closed.consts, jaxpr=closed.jaxpr)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def _remat2(self, equation: JaxprEqn, inputs: list[Any], note: Any, loops: Loops) -> Any:
        settings = equation.params
        if settings["differentiated"]:  # A backward pass, which repeats what the rules have seen.
            return applied(equation, inputs), note
        call = functools.partial(self._call, settings["jaxpr"], inputs, note, loops)
        prevent_cse = settings["prevent_cse"] is not False
        return jax.checkpoint(call, prevent_cse=prevent_cse, policy=settings["policy"])()

    def _custom_jvp_call(
        self, equation: JaxprEqn, inputs: list[Any], note: Any, loops: Loops
    ) -> Any:
        # The outputs come from the equation itself, which keeps its derivative.
        return applied(equation, inputs), self._jit(equation, inputs, note, (*loops, None))[1]

    _custom_vjp_call = _custom_vmap_call = _custom_jvp_call

    def _cond(self, equation: JaxprEqn, inputs: list[Any], note: Any, loops: Loops) -> Any:
        if equation.params.get("branches_platforms"):  # A branch may lower for its platform alone.
            return applied(equation, inputs), note
        branches = [
            functools.partial(self._call, branch, inputs[1:], note, (*loops, None))
            for branch in equation.params["branches"]
        ]
        return lax.switch(inputs[0], branches)

    def _scan(self, equation: JaxprEqn, inputs: list[Any], note: Any, loops: Loops) -> Any:
        settings = equation.params
        jaxpr, length = settings["jaxpr"], settings["length"]
        carried = unstacked([var.aval for var in equation.outvars], jaxpr.out_avals)
        whole = unstacked([var.aval for var in equation.invars], jaxpr.in_avals)
        constants, start = inputs[: whole - carried], inputs[whole - carried : whole]

        def step(carry: Any, xs: list[Any]) -> Any:
            given = [*constants, *carry[0], *xs]
            outputs, note = self._call(jaxpr, given, carry[1], (*loops, length))
            return (outputs[:carried], note), outputs[carried:]

        options = {name: settings[name] for name in ("length", "reverse", "unroll")}
        (last, note), ys = lax.scan(step, (start, note), inputs[whole:], **options)
        return [*last, *ys], note

    def _while(self, equation: JaxprEqn, inputs: list[Any], note: Any, loops: Loops) -> Any:
        settings, loops = equation.params, (*loops, None)
        if settings["cond_jaxpr"].out_avals[0].shape:  # Lanes that have ended run on, unused.
            return applied(equation, inputs), note
        first = settings["cond_nconsts"]
        end = first + settings["body_nconsts"]

        def tested(carry: list[Any], note: Any) -> Any:
            given = [*inputs[:first], *carry]
            (goes_on,), note = self._call(settings["cond_jaxpr"], given, note, loops)
            return carry, note, goes_on

        def step(state: Any) -> Any:
            given = [*inputs[first:end], *state[0]]
            return tested(*self._call(settings["body_jaxpr"], given, state[1], loops))

        return lax.while_loop(lambda state: state[2], step, tested(inputs[end:], note))[:2]
