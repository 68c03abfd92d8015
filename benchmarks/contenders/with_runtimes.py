"""ONNX Runtime and OpenVINO, on the CPU, running what torch exports. They do inference only."""

import functools
import io
import sys

import torch

from benchmarks.contenders import with_torch

sys.modules["openvino_telemetry"] = None  # OpenVINO then sends no usage reports.


def forms(module, x):
    import onnxruntime
    import openvino

    @functools.cache
    def exported():
        file = io.BytesIO()
        torch.onnx.export(
            module.cpu().eval(), (torch.tensor(x),), file, input_names=["x"], dynamo=False
        )
        return file.getvalue()

    @functools.cache
    def session():
        options = onnxruntime.SessionOptions()
        # Its threads would otherwise spin after a call, and slow whoever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.intra_op_num_threads = torch.get_num_threads()
        return onnxruntime.InferenceSession(exported(), options, ["CPUExecutionProvider"])

    @functools.cache
    def request():
        core = openvino.Core()
        options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        return core.compile_model(
            core.read_model(exported()), "CPU", options
        ).create_infer_request()

    return {
        "onnxruntime": lambda: session().run(None, {"x": x})[0],
        "openvino": lambda: request().infer([x], share_inputs=True, share_outputs=True)[0],
    }


def inference(layers, x):
    return forms(with_torch.build(layers), x)


def training(layers, x, labels):
    return {}
