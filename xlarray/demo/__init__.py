"""What `xlarray demo` works on: a made-up model, a small dump, and a race with NumPy."""
