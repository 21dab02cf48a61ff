"""This package assigns layouts, and explains them.

`rules` states what a module demands as a `graph`, which `problem` reduces to variables and costs.
`propagation` and `search` choose a value for each variable, and `rewriting` builds the new module.
`checking` and `tracing` read the same graph for a module whose layouts are already chosen.
`simplifier` removes what the chosen layouts have made needless.
"""
