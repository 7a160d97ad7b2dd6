"""The parts of `causal_attention.distributed`. Imports point down this list.

    call.py        one `ring_attention` call: checks, agreement, autograd
    shards.py      `shard` and `unshard`
    passes.py      forward and backward around the ring
    pairs.py       which pieces of queries see which pieces of keys, and through what mask
    agreement.py   the ranks compare their arguments before any tensor moves
    ranks.py       the process group, and transfers between neighbours
    zigzag.py      which tokens a rank holds

A *piece* is a run of consecutive tokens. A *shard* is a rank's two pieces, end to end. A *block* is
a shard of K with its shard of V; its *owner* is the rank that it starts from.
"""
