"""Convert the inputs of an ONNX file to the run's encoded rows."""
