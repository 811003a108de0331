"""One module for each contender, imported only in a process of its own.

`prepare(job)` writes the sources into the folder `job.store`; a contender that reads them as they are has none.
`batches(job)` opens the store and returns one pass over it, which can be iterated again for another.
A contender whose batches lack their places has `located_batch(job)`, whose pixels are checked instead.
"""
