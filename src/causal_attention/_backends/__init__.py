"""The back ends, `cpu` and `triton`, and the dense `reference` that both are tested against.

A back end is two functions that fill arrays which the framework allocated:

    forward(plan, q, source, (out, lse or None, stats or None))
    backward(plan, q, source, (out, stats), (grad_out, grad_lse or None), gradients)

All arrays are 4-D, and inputs may have any strides, apart from:

    lse, grad_lse     (batch, heads, queries), in the sum type
    stats             (batch, heads, queries, 2), in the sum type: each row's maximum score and its
                      sum of exp(score - maximum). An lse alone loses the sum when scores are huge.
    gradients.q       in q's type; the others are contiguous and in the sum type
    gradients.sinks   None, or shaped as the call's; so is gradients.bias
"""
