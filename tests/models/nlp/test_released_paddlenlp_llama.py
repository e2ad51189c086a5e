import normdispatch as nd
from models.language_models import calls_of
from released.stored import assert_gives_the_stored_result, load_pickle, logits


def test_a_llama_that_an_earlier_release_pickled_is_still_patched():
    model = load_pickle("0.1.0/paddlenlp_llama")
    assert_gives_the_stored_result("0.1.0/paddlenlp_llama", logits(model))
    assert (calls_of("rms_norm"), calls_of("attention")) == (3, 1)
    assert [layer.already_patched for layer in nd.patch(model).patched] == [True] * 4
