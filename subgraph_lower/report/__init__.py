"""What people read about a compiled graph: its kernels and fallbacks, timings, files and page."""
