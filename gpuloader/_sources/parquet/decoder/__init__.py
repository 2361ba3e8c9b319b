"""Our own Parquet decoder: many columns of one or many row groups go to an arena in a few calls.

It reports no errors. Whatever is unusual or damaged is left to Arrow, which has the last word.
`_kernels/parquet/` has the loops.
"""
