"""torch's layer samples (`module_db`), in the form of operator samples.

A layer becomes a function of its parameters and inputs, so the gradients of both are compared.
"""

import copy
import inspect
from types import SimpleNamespace

import jax
import torch
from torch.testing._internal.common_modules import module_db

import jnd
from jnd import nn

LAYER = "layer."


class LayerEntry:
    """What the harness reads of an entry of `op_db`."""

    supports_autograd = True

    def __init__(self, info):
        self.info = info
        self.name = self.full_name = LAYER + info.module_cls.__name__

    def supported_dtypes(self, device):
        return self.info.dtypes

    def sample_inputs(self, device, dtype, requires_grad):
        for training in (True, False) if self.info.train_and_eval_differ else (True,):
            for sample in self.info.module_inputs_func(
                self.info,
                device=device,
                dtype=dtype,
                requires_grad=requires_grad,
                training=training,
            ):
                if (call := sample.forward_input) is not None:
                    built = Built(self.info.module_cls, sample.constructor_input, training)
                    parameters = dict(built.module.named_parameters())
                    inputs = (built, call.args, call.kwargs)
                    yield SimpleNamespace(input=parameters, args=inputs, kwargs={})

    @staticmethod
    def op(parameters, built, args, kwargs):
        module = copy.deepcopy(built.module)
        output = torch.func.functional_call(module, parameters, args, kwargs)
        return output, dict(module.named_buffers())

    @staticmethod
    def ours(parameters, built, args, kwargs, *, key):
        layer = nn.load_state_dict(built.ours(), built.module.state_dict() | parameters)
        output, layer = (nn.train if built.training else nn.run)(layer, *args, **kwargs, key=key)
        state = nn.state_dict(layer)
        return output, {name: state[name] for name, _ in built.module.named_buffers()}


class Built:
    """A torch layer, and the arguments that made it."""

    def __init__(self, cls, arguments, training):
        self.module = cls(*arguments.args, **arguments.kwargs).float().train(training)
        self.arguments, self.training = arguments, training

    def ours(self):
        return _layer(type(self.module).__name__, self.arguments.args, self.arguments.kwargs)


def _layer(name, args, kwargs):
    cls = getattr(nn, name)
    kwargs = {k: _converted(v) for k, v in kwargs.items() if k != "device"}
    if "key" in inspect.signature(cls).parameters:
        kwargs["key"] = jax.random.key(0)
    return cls(*map(_converted, args), **kwargs)


def _converted(value):
    if isinstance(value, torch.Tensor):
        return jnd.array(value.detach().numpy())
    if isinstance(value, torch.dtype):
        return getattr(jnd, str(value).removeprefix("torch."))
    if isinstance(value, torch.nn.TransformerEncoderLayer):
        attention = value.self_attn
        sizes = (attention.embed_dim, attention.num_heads, value.linear1.out_features)
        settings = (value.dropout.p, value.activation, value.norm1.eps, attention.batch_first)
        more = (value.norm_first, value.linear1.bias is not None)
        return _layer("TransformerEncoderLayer", sizes + settings + more, {})
    if inspect.isroutine(value) and value.__module__.startswith("torch"):
        return getattr(nn.functional, value.__name__)
    return value


ENTRIES = [LayerEntry(info) for info in module_db if not info.is_lazy]
