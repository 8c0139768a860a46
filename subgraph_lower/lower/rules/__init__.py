"""One rule per operator. Importing this package registers them."""

from . import arithmetic, indexing, movement, reductions
