"""Gradients from PyTorch's autograd: in float64 as the truth, and in 16 bits as the bound."""

import torch


def tracked(tensors):
    """New leaves for the dense floating-point tensors of a dict."""
    return {
        name: value.detach().requires_grad_()
        for name, value in tensors.items()
        if torch.is_tensor(value) and value.is_floating_point()
    }


def gradients_of(function, arguments, names, d_results):
    leaves = tracked({name: arguments[name] for name in names})
    results = function(**arguments | leaves)
    found = torch.autograd.grad(results, list(leaves.values()), d_results, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def assert_gradients(gradients, plain, arguments, d_results, dtype):
    """`plain` takes the arguments and a dtype to work in. Each of `gradients` is within twice its
    largest error in `dtype` and a unit in the last place. Among a few elements, that error
    can be small by chance, so they get twice as much."""
    widened = {name: value.double() for name, value in tracked(arguments).items()}
    exact = gradients_of(
        plain, arguments | widened | {"dtype": torch.float64}, gradients, d_results
    )
    rounded = gradients_of(plain, arguments | {"dtype": dtype}, gradients, d_results)
    for name, got in gradients.items():
        assert (got.shape, got.dtype) == (arguments[name].shape, arguments[name].dtype), name
        if got.numel() == 0:
            continue
        want = exact[name]
        error, plain_error = ((x - want).abs().max().item() for x in (got, rounded[name]))
        bound = 2 * plain_error + torch.finfo(dtype).eps * want.abs().max().item() + 1e-5
        assert error <= bound * (2 if got.numel() <= 16 else 1), (name, error, plain_error)
