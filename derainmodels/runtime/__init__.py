"""Model execution: device, precision, batching and ONNX."""
