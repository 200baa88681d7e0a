"""Learns in one extra step what would slow the profiled ones: the module and line of each op, and the peak of memory.

`lines` follows the Python code and leaves markers in a profile of that step. `ops` reads which marker came before
each op, `matching` carries that to the ops of the profiled steps by their order, and `origins` stores the result.
"""
