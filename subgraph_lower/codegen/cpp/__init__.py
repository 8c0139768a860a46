"""The C++ back end: explicit SIMD and OpenMP, with no system headers."""

from .unit import INCLUDE_DIR, CppSource, emit_cpp, translation_units
