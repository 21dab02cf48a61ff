"""The lazy array: a graph of nodes, its normal form, and the schedules that compute it.

1. `nodes` are immutable values. `rewrites` makes each new one in normal form.
2. `bands` cuts a job into boxes of tens of megabytes, and deals them out to threads.
3. `fetching` makes the graph of one band *ready*: all that it reads is then in memory.
4. `lowering` turns a ready graph into a schedule, whose blocks go from stage to stage in cache.
5. One of the `sinks` takes those blocks.

A graph over arrays in memory is usually ready as it is, and then skips the second and third steps.
"""
