"""The exceptions that users can catch."""


class SubgraphLowerError(RuntimeError):
    """The base of every error that this package raises about compiling."""


class SubgraphLoweringException(SubgraphLowerError):
    """A subgraph is not pointwise, or uses an operator that has no rule."""


class FallbackError(SubgraphLowerError):
    """Under `strict`, something that should have been fused was not."""


class BuildError(SubgraphLowerError):
    """The C++ compiler or Triton is missing, or does not work."""


class InternalError(SubgraphLowerError):
    """A fault in this package. It is never turned into a fallback."""
