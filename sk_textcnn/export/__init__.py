"""Export to ONNX and ``tokenizer.json``, which run without Python."""
