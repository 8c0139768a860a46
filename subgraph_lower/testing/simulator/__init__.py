"""Executes the PTX that Triton compiles, on the CPU, and watches every access to memory.

A register is a numpy array with an element for each thread, so one instruction advances thousands
of threads. Each instruction is decoded once, into a function of the threads. Read in this order:

    ptx           the text, as functions and instructions
    threads       registers, and which threads take part in an instruction
    arithmetic    instructions within one thread, with `floats` for formats and rounding
    collectives   instructions across a warp: shuffles, reductions and votes
    memory        bounds, alignment and unwritten memory, with `races` for what is unordered
    transfers     loads, stores, atomics and asynchronous copies
    tensor_cores  matrix products
    control       branches, calls and barriers
    grid          one launch, in several orders, with `findings` for the wording of errors
    launcher      the GPU's own launcher, with all this in place of the driver
"""
