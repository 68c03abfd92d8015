"""Reading a TorchScript archive."""

from functools import cached_property
from typing import Any

from jnd.io._base.errors import LoadError, UnsupportedOps, listing
from jnd.io._base.lazy_array import Stored
from jnd.io._base.limits import check_limit
from jnd.io._base.placeholder import Placeholder
from jnd.io._base.zip_archive import Archive
from jnd.io._formats.torch.checkpoint import BUILDERS, unpickle_record
from jnd.io._programs import aten
from jnd.io._programs.aten.run import Run
from jnd.io._programs.aten.tensor import as_input, map_nested
from jnd.io._programs.saved_model import Program
from jnd.io._programs.script import analysis, code
from jnd.io._programs.script.attributes import Attributes
from jnd.io._programs.script.code import Class, Definitions, Instance
from jnd.io._programs.script.interpreter import Interpreter
from jnd.io._programs.state import State
from jnd.io._programs.weights import Role, Weights
from jnd.nn._base.pytree import join

_TAGGED = ("build_intlist", "build_doublelist", "build_boollist", "build_tensorlist")
_BUILDERS = BUILDERS | {
    f"torch.jit._pickle.{name}": lambda u, value, tag=None: value
    for name in (*_TAGGED, "restore_type_tag")
}
_PACKED_LINEAR = "__torch__.torch.classes.quantized.LinearPackedParamsBase"


class Script(Program):
    """A module's code and attributes, and the method that a call runs."""

    def __init__(
        self,
        definitions: Definitions,
        root: Instance,
        constants: Any,
        method: str,
        weights: Weights,
    ) -> None:
        self.definitions, self.root, self.constants = definitions, root, constants
        self.method = root.cls.methods[method]
        super().__init__(weights.digest(), weights.source.limits)

    def __call__(self, run: Run, state: State, args: Any, kwargs: dict[str, Any]) -> Any:
        interpreter = Interpreter(run, state, self.definitions, self.constants)
        module = interpreter.instantiate(self.root)
        attributes = Attributes(module, state, self.definitions)
        _, *given = interpreter.bind(self.method, [module, *args], kwargs).values()
        kinds = [
            code.dotted(p.annotation) if p.annotation else "" for p in self.method.tree.args.args
        ]
        inputs = tuple(
            as_input(value) if kind == "Tensor" else interpreter.named(value, kind)
            for value, kind in zip(given, kinds[1:], strict=True)
        )
        # The code calls the hooks of inner modules, but not those of the outermost.
        for hook in self._hooks("__forward_pre_hooks__"):
            if (changed := interpreter.call(hook, [module, inputs], {})) is not None:
                inputs = changed if isinstance(changed, tuple) else (changed,)
        output = interpreter.call(self.method, [module, *inputs], {})
        for hook in self._hooks("__forward_hooks__"):
            if (changed := interpreter.call(hook, [module, inputs, output], {})) is not None:
                output = changed
        attributes.note_changes(self._read)
        return map_nested(_as_data, output)

    @cached_property
    def _read(self) -> set[str]:
        return analysis.read_attributes(self.definitions)

    def _hooks(self, kind: str) -> list[code.Function]:
        names = self.root.cls.listed(kind) if self.method.tree.name == "forward" else []
        return [self.root.cls.methods[name] for name in names]


def _as_data(value: Any) -> Any:
    """An object leaves the model as a dict of its attributes."""
    return map_nested(_as_data, value.attributes) if isinstance(value, Instance) else value


def read_script(archive: Archive, root: str, weights: Weights, method: str) -> Program:
    """The program of an archive from `torch.jit.save`."""
    definitions: Definitions = {}
    folder = f"{root}code/"
    for name in sorted(n for n in archive if n.startswith(folder) and n.endswith(".py")):
        source = archive.read(name)
        weights.note(name.removeprefix(folder), source)
        definitions |= code.parse(name[len(folder) : -3].replace("/", "."), source)
    unknown = list(analysis.unsupported_ops(definitions))
    if "prim::ConstantMKLDNNTensor" in unknown:
        raise UnsupportedOps(
            unknown,
            "optimize_for_inference left its weights out of the file, so torch cannot load it "
            "either. Save the model after torch.jit.freeze alone",
        )
    module = unpickle_record(archive, root, "data", _BUILDERS)
    objects = _Objects(definitions, weights)
    if method not in (methods := objects.class_of(module).methods):
        if not methods:
            raise LoadError("it holds tensors but no forward method: read them with io.load")
        raise LoadError(f"it has no method {method!r}: pass method= one of {listing(methods)}")
    if unknown and not all(
        map(aten.is_supported, analysis.certain_ops(definitions, methods[method]))
    ):
        raise UnsupportedOps(unknown)
    objects.add_weights(module, "")
    instance = objects.convert(module, "")
    saved = unpickle_record(archive, root, "constants", _BUILDERS)
    # Freezing takes away `training`, and turns the weights into constants.
    frozen = "training" not in module.state
    statistics = analysis.not_trained(definitions) if frozen else set()
    constants = {}
    for i, value in enumerate(saved):
        role = Role.BUFFER if f"CONSTANTS.c{i}" in statistics else Role.PARAMETER
        constants[f"c{i}"] = objects.convert(
            value, f"CONSTANTS.c{i}", role if frozen else Role.TRANSIENT
        )
    weights.note(method, module.name)
    return Script(definitions, instance, constants, method, weights)


class _Objects:
    """Turns what was unpickled into instances, with a slot for each tensor."""

    def __init__(self, definitions: Definitions, weights: Weights) -> None:
        self._definitions, self._weights = definitions, weights
        self._converted: dict[int, Any] = {}
        self._visits = 0
        self._written = analysis.written_attributes(definitions)

    def class_of(self, node: Any) -> Class:
        """The class of a saved object."""
        name = getattr(node, "name", type(node).__name__)
        if not isinstance(cls := self._definitions.get(name), Class):
            raise LoadError(f"it holds a {name!r:.120}, whose code is not in the file")
        if not isinstance(node.state, dict):
            raise LoadError(f"its class {name!r:.120} has a __setstate__, which is not supported")
        return cls

    def add_weights(self, module: Placeholder, path: str) -> None:
        """Parameters and buffers come first, since other attributes may mention them."""
        self._visit(path)
        cls = self.class_of(module)
        for kind, role in (("__parameters__", Role.PARAMETER), ("__buffers__", Role.BUFFER)):
            for name in cls.listed(kind):
                if module.state.get(name) is not None:
                    self._weights.add(join(path, name), module.state[name], role)
        for name, value in module.state.items():
            if isinstance(value, Placeholder) and value.name != _PACKED_LINEAR:
                self.add_weights(value, join(path, name))

    def convert(self, value: Any, path: str, role: Role = Role.TRANSIENT) -> Any:
        """The form in which the program keeps `value`."""
        self._visit(path)
        if isinstance(value, Placeholder) and value.name == _PACKED_LINEAR:
            return self.convert(value.state, path)  # Its weight and its bias.
        if isinstance(value, Stored):
            is_state = not self._written.isdisjoint(path.split("."))
            slot = (self._weights.add if is_state else self._weights.add_constant)(
                path, value, role
            )
            self._weights.note(path, slot.key)
            return slot
        if not isinstance(value, Placeholder | dict | list | tuple):
            self._weights.note(path, value)
            return value
        if id(value) not in self._converted:
            made: Any
            if isinstance(value, Placeholder):
                made = Instance(self.class_of(value), self.convert(value.state, path, role))
            elif isinstance(value, dict):
                made = {k: self.convert(v, join(path, str(k)), role) for k, v in value.items()}
            else:
                items = (self.convert(v, join(path, str(i)), role) for i, v in enumerate(value))
                made = list(items) if isinstance(value, list) else tuple(items)
            self._converted[id(value)] = made
        return self._converted[id(value)]

    def _visit(self, path: str) -> None:
        self._visits += 1
        source = self._weights.source
        source.check_work(self._visits)
        check_limit(source.limits, "nesting", path.count("."), "its modules are nested to depth")
