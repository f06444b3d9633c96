"""The native back end: a program of the IR as machine code for this CPU.

    lowering -> scheduling -> loops, products, moves (kernels) -> linking -> target

`learning` runs learning steps with it, `acting` runs policies, and `phases` compiles routines.
`sequences` chains such calls into one, and `threads` adds threads. No result depends on the number
of threads, since each element is summed in one order by one thread.
"""
