"""Deploy a stored run as an ONNX file, an HTTP server or an MLflow model."""
