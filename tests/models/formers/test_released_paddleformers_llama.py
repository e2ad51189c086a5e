import normdispatch as nd
from models.language_models import calls_of
from released.stored import assert_gives_the_stored_result, load_pickle, logits


def test_a_llama_that_an_earlier_release_pickled_is_still_patched():
    model = load_pickle("0.1.0/paddleformers_llama")
    assert_gives_the_stored_result("0.1.0/paddleformers_llama", logits(model))
    assert (calls_of("rms_norm"), calls_of("masked_softmax")) == (3, 1)
    patched = nd.patch(model).patched
    assert sum(layer.already_patched for layer in patched) == 5
    # That release patched neither the rotary layer nor the parent that drops the weights, without which none is fused.
    assert [layer.name for layer in patched if not layer.already_patched] == ["model.layers.0", "model.rotary_emb"]
    assert_gives_the_stored_result("0.1.0/paddleformers_llama", logits(model))
    assert calls_of("attention") == 1
