"""Lets programs that earlier releases saved find the modules that have moved since."""

from __future__ import annotations

import importlib
import re
import sys

_PACKAGE = __name__.partition(".")[0]
# Dynamo stores the name of each module that it traced through, and imports those on loading.
_TRACED = {
    "frontend.operators.enable": "integrations.enable",
    "frontend.operators.transformers_layers": "integrations.transformers_layers",
    **{
        f"frontend.operators.scan_{name}": f"frontend.operators.associative_scan.{name}"
        for name in ("leaves", "generic", "dispatch")
    },
    "lowering.attention_unfused": "lowering.attention.unfused",
}
_TRITON_IMPORT = re.compile(rf"^(from {_PACKAGE}[\w.]+) import (triton|attention)_", re.MULTILINE)
_TURNING_FAULTS = re.compile(r"^ *faults=.*\n(?= *COLUMNS=)", re.MULTILINE)


def alias_traced_modules() -> None:
    """Makes the modules that format 1 may name importable by those names."""
    for old, new in _TRACED.items():
        sys.modules.setdefault(f"{_PACKAGE}.{old}", importlib.import_module(f"{_PACKAGE}.{new}"))


def current_triton_text(text: str) -> str:
    """A saved Triton module, with its imports and calls as those modules now have them."""
    text = _TURNING_FAULTS.sub("", text).replace("sl.divide_row(", "tl.div_rn(")
    return _TRITON_IMPORT.sub(r"\1.\2 import ", text)
