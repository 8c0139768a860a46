"""Compiles Python's own loops as `scan` is compiled.

`rolling` finds them in a graph that Dynamo has unrolled, and `integrations.dynamo_loops` keeps
Dynamo from unrolling them. Both make a `loop.python_loop` node, which `steps` turns into a loop
operator while AOTAutograd traces.
"""
