"""A simulated GPU, on which the official CUDA builds of vLLM and PyTorch run. It counts memory and computes nothing."""
