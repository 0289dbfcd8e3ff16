"""The CPU's kernels. LLVM compiles each in memory when it is first used.

Every sum is added in the order in which the kernel writes it, and one thread makes the whole of it.
So no result depends on the batch or on the number of threads.
"""
