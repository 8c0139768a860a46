"""What `enable()` does to torch and to transformers."""
