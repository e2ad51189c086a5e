from support.devices import run_on_device


def test_patch_names_the_flag_that_a_device_without_a_contiguous_kernel_needs():
    result = run_on_device(
        """
        import paddle
        import pytest
        import normdispatch as nd

        model = paddle.nn.Linear(2, 2)
        with pytest.warns(nd.DispatchWarning, match="acme .* FLAGS_use_stride_kernel=0"):
            print(nd.patch(model))
        with pytest.raises(RuntimeError, match="contiguous"):
            model(model.weight.transpose([1, 0]) + 1)

        paddle.set_device("cpu")
        assert len(nd.patch(model).notes) == 1
        assert nd.patch(paddle.nn.Linear(2, 2)).notes == ()

        paddle.set_device("acme")
        paddle.set_flags({"FLAGS_use_stride_kernel": False})
        assert nd.patch(model).notes == ()
        assert model(model.weight.transpose([1, 0]) + 1).shape == [2, 2]
        """,
        name="acme",
    )
    assert "note: acme cannot make a strided tensor contiguous" in result.stdout
