"""What several back ends share: graphs in plain ONNX, quantised weights and weight files."""
