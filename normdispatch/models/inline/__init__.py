"""Guard and fuse attention that a layer spells out in Paddle ops, whatever its family.

`search` finds such layers. `rewriting` compiles a copy of their code whose calls and operators pass through `calls`.
There a batched product becomes a `Deferred` tensor, and `steps` records what is done to it. If that is a scale, masks,
a softmax, dropout and a second product, `nd.attention` runs. Any other use runs the stock ops on a guarded product.
"""
