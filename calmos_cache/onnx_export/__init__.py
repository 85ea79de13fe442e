"""A saved model -> an ONNX graph from a waveform to its score."""
