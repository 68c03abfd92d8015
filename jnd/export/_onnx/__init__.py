"""Writing a traced program as ONNX. Only this package imports `onnx`."""
