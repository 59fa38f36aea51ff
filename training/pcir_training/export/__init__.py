"""Exporting a trained detector to ONNX and TensorRT."""
