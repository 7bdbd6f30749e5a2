"""Read lazy tensors from files into numpy arrays, on threads and in small buffers."""
