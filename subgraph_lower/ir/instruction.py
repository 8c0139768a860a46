"""One scalar operation, and where in the user's program it comes from."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..index import Expr, IndirectIndex, variables
from .buffer import Element

EFFECTS = frozenset({"store", "reduce", "check"})


class Origin(NamedTuple):
    """The FX node that something was lowered from, and the user's line behind that node."""

    node: str
    operator: str
    file: str = ""
    line: int = 0
    code: str = ""
    function: str = ""

    @property
    def source(self) -> str:
        name = self.file.replace("\\", "/").rpartition("/")[2]
        return f"{name}:{self.line}: {self.code}" if self.file else ""


class Instruction(NamedTuple):
    """One operation. `args` are value numbers; `attrs` is whatever else the handler is given.

    op           args                    attrs
    constant                             value, its text (which tells 0.0 from -0.0)
    cast         value                   dtype
    bitcast      value                   dtype, source dtype
    index_value                          index
    nonnegative                          index
    as_index     value                   size
    load         [mask]                  Element
    store        value, [mask]           Element
    check        holds                   Fault
    reduce       values                  Combiner, an Element or None per value
    scan         values, captures        Combiner, axis
    part         scan                    which of its results
    """

    op: str
    dtype: torch.dtype | None
    args: tuple[int, ...] = ()
    attrs: tuple[Any, ...] = ()

    @property
    def elements(self) -> tuple[Element, ...]:
        """The memory that is read or written."""
        if self.op in ("load", "store", "reduce"):
            return tuple(attr for attr in self.attrs if isinstance(attr, Element))
        return ()

    @property
    def indices(self) -> tuple[Expr, ...]:
        if self.op in ("index_value", "nonnegative", "as_index"):
            return self.attrs
        if self.op == "scan":
            return self.attrs[1:]
        return tuple(element.offset for element in self.elements)

    @property
    def inputs(self) -> tuple[int, ...]:
        """The values needed, counting those that reach an index through `as_index`."""
        read = [
            v for index in self.indices for v in variables(index) if isinstance(v, IndirectIndex)
        ]
        return self.args + tuple(sorted(variable.number for variable in read))
