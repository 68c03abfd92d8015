"""Tracing a model, and writing its ONNX file."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

from jnd._core.errors import printable
from jnd.export._onnx.converter import LAYER, Converter, Failure
from jnd.export._onnx.graph import Value, all_nodes
from jnd.io._base.atomic import writing
from jnd.io._base.byte_reader import File
from jnd.nn._base.fusion import observer
from jnd.nn._base.pytree import Node, walk

# A file asks for the oldest opset that has its ops, since more runtimes read that.
_OPSET = 20
_NEWER = {"DequantizeLinear": 21, "GroupNormalization": 21, "Attention": 23, "RMSNormalization": 23}
# A protocol buffer holds 2 GiB, and the nodes need some of that.
_MOST_BYTES = 2**31 - 2**26
# A runtime's shape inference reads only the small tensors that are inside the file.
_SMALL, _PAGE = 1024, 4096


@contextlib.contextmanager
def naming_layers(model: Any) -> Iterator[None]:
    """Mark each step that is traced with its layer. This also keeps the CPU's fusion out."""
    paths = {id(layer): path for path, layer in walk(model)} if isinstance(model, Node) else {}

    def observe(layer: Node, call: Callable[[], Any]) -> Any:
        path, kind = paths.get(id(layer)), type(layer).__name__
        with jax.named_scope(LAYER + (f"layer {path!r} ({kind})" if path else kind)):
            return call()

    token = observer.set(observe)
    try:
        yield
    finally:
        observer.reset(token)


def write(file: File, program: Any, inputs: dict[str, Any], outputs: Sequence[str]) -> None:
    """Write a jaxpr, given the name and the dtype in the file of each input, and each output's."""
    converter = Converter()
    graph, declared, given = converter.graph, [], []
    for (name, dtype), aval in zip(inputs.items(), program.in_avals, strict=True):
        declared.append(value := Value(name, aval.shape, dtype))
        graph.read_sizes(value)
        cast = name if dtype == aval.dtype else graph.cast(name, aval.dtype)
        given.append(Value(cast, aval.shape, aval.dtype))
    results = converter.run(program, given)
    for y in results:
        if isinstance(y, Failure):
            place = f" in {printable(y.layer)}" if y.layer else ""
            raise NotImplementedError(
                f"export: cannot write {y.op}{place} as ONNX: {y.cause}. Under a name that does "
                "not end in .onnx, the model is written as StableHLO, which has every op"
            )
    main = graph.finished(declared, results, outputs)
    nodes = list(all_nodes(main.node))
    opsets = [helper.make_opsetid("", max(_NEWER.get(each.op_type, _OPSET) for each in nodes))]
    model = helper.make_model(
        main,
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="jnd",
        producer_version=metadata.version("jnd"),
    )
    read = dict.fromkeys(name for each in nodes for name in each.input)
    constants = {name: graph.constants[name] for name in read if name in graph.constants}
    is_large = sum(x.nbytes for x in constants.values()) > _MOST_BYTES
    if is_large and not isinstance(file, str | os.PathLike):
        raise ValueError("export: above 2 GB the weights go in a second file, so give a path")
    with contextlib.ExitStack() as files:
        stream = files.enter_context(writing(file))
        if is_large:
            beside = Path(f"{os.fspath(file)}.data")  # type: ignore[arg-type]
            data = files.enter_context(writing(beside))
        for name, x in constants.items():
            tensor = numpy_helper.from_array(np.asarray(x, order="C"), name)
            if is_large and x.nbytes > _SMALL:
                _move(tensor, data, beside.name)
            model.graph.initializer.append(tensor)
        stream.write(model.SerializeToString())


def _move(tensor: onnx.TensorProto, data: IO[bytes], location: str) -> None:
    data.write(bytes(-data.tell() % _PAGE))  # A runtime can then map it.
    start, length = data.tell(), data.write(tensor.raw_data)
    external_data_helper.set_external_data(tensor, location, start, length)
    tensor.ClearField("raw_data")
