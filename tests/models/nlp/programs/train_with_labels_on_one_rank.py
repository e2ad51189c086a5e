"""Train patched models under DataParallel, with every label ignored on all ranks but the first."""

import numpy as np
import paddle

import normdispatch as nd
from models.language_models import IGNORED, token_ids
from models.nlp_families import small_model

has_labels = paddle.distributed.get_rank() == 0
labels = token_ids() if has_labels else paddle.full_like(token_ids(), IGNORED)
for family in ("Llama", "Mistral"):
    model = small_model(family)
    nd.patch(model)
    parallel = paddle.DataParallel(model)
    optimizer = paddle.optimizer.AdamW(5e-3, parameters=model.parameters())
    losses = []
    for _ in range(10):
        loss = parallel(token_ids(), labels=labels)[0]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 2 if has_labels else losses == [0] * 10, losses

    both = []
    paddle.distributed.all_gather(both, paddle.concat([it.detach().flatten() for it in model.parameters()]))
    assert np.array_equal(both[0].numpy(), both[1].numpy())
    print(family, "trained")
