"""The text of a library for C: its header, the host in C++, its weights and a CMake project."""
