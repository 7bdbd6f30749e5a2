"""Reading lazy tensors from files into numpy arrays, on threads and through small buffers."""
