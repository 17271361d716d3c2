"""Test data, and the comparisons that the tests of all operators share.

A `function` or `reference` here takes one list of tensors, and returns a tensor or a sequence.
"""

import contextlib

import torch

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTS = [torch.int64, torch.int32]
DTYPES = [*FLOATS, *INTS, torch.int16, torch.int8, torch.uint8, torch.bool]
DTYPES += [torch.complex64, torch.complex128]
# PyTorch moves these but has few other kernels for them.
STORAGE_DTYPES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64]
LAYOUTS = ["contiguous", "transposed", "stepped", "unaligned", "window", "expanded"]
# Around every vector width, and past the sizes at which kernels change their method.
WIDTHS = [*range(1, 20), 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 257, 1023, 2049, 4100]
# Around the counts at which a CUDA launch is split, and far beyond.
COUNTS = [56, 140, 161, 1000, 5000, 30000]


def laid_out(x, layout):
    """`x` with other strides. Only "expanded" changes its values."""
    if x.dim() == 0 or layout == "contiguous":
        return x
    if layout == "transposed":
        reverse = list(reversed(range(x.dim())))
        return x.permute(reverse).contiguous().permute(reverse)
    if layout == "expanded":
        return x[:1].expand(x.shape)
    if layout == "unaligned":
        return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x)
    if layout == "stepped":
        return x.new_zeros(*x.shape, 2)[..., 1].copy_(x)
    assert layout == "window"
    return x.new_zeros([n + 2 for n in x.shape])[(slice(1, -1),) * x.dim()].copy_(x)


def data(shape, device, dtype=torch.float32, layout="contiguous"):
    if dtype.is_complex or dtype.is_floating_point:
        x = torch.randn(shape, dtype=torch.complex128 if dtype.is_complex else torch.float64)
    else:
        x = torch.randint(2 if dtype == torch.bool else 2**62, shape)
    return laid_out(x.to(dtype).to(device), layout)


def row_ids(rows, count, device, dtype=torch.int64, layout="contiguous"):
    return laid_out(torch.randint(max(rows, 1), (count,), dtype=dtype).to(device), layout)


def listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def bits(x):
    return x.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def assert_same_bits(actual, expected):
    for i, (a, e) in enumerate(zip(listed(actual), listed(expected), strict=True)):
        assert (a is None) == (e is None), f"result {i}"
        if a is not None:
            assert (a.shape, a.dtype, a.device) == (e.shape, e.dtype, e.device), f"result {i}"
            assert a.numel() == 0 or torch.equal(bits(a), bits(e)), f"result {i}: {a} is not {e}"


def check_values(function, reference, inputs):
    results = listed(function(inputs))
    assert_same_bits(results, reference(inputs))
    taken = {x.untyped_storage().data_ptr() for x in inputs if x is not None}
    for result in results:
        if result is not None and result.numel() > 0:
            assert result.is_contiguous()
            assert result.untyped_storage().data_ptr() not in taken
            taken.add(result.untyped_storage().data_ptr())


def takes_gradient(x):
    return x is not None and (x.is_floating_point() or x.is_complex())


def as_leaves(inputs, constants=(), exact=False):
    """A leaf for each input. A tensor that is listed twice stays one tensor."""
    leaves = {}
    for i, x in enumerate(inputs):
        if takes_gradient(x) and id(x) not in leaves:
            dtype = torch.promote_types(x.dtype, torch.float64) if exact else x.dtype
            leaves[id(x)] = x.detach().to(dtype).requires_grad_(i not in constants)
    return [leaves.get(id(x), x) for x in inputs]


def whole_numbers_like(x):
    """Exact in every float dtype. Their sums are exact in float32, but not in 16 bits."""
    draw = lambda: torch.randint(-127, 128, x.shape, dtype=torch.float64)  # noqa: E731
    return (torch.complex(draw(), draw()) if x.is_complex() else draw()).to(x.device, x.dtype)


def needs_gradient(x):
    return x is not None and x.requires_grad


def gradients(results, leaves, upstream):
    """`upstream` maps the position of a result to its gradient."""
    return torch.autograd.grad(
        [results[i] for i in upstream],
        [x for x in leaves if needs_gradient(x)],
        [grad.to(results[i].dtype) for i, grad in upstream.items()],
        materialize_grads=True,
    )


def check_gradients(function, reference, inputs, constants=(), unused=(), layout="contiguous"):
    """Each gradient must be the exact sum, rounded once.

    `constants` are inputs that take no gradient, and `unused` are results left out of the loss.
    """
    leaves, exact_leaves = as_leaves(inputs, constants), as_leaves(inputs, constants, exact=True)
    results, exact_results = listed(function(leaves)), listed(reference(exact_leaves))
    for result, exact in zip(results, exact_results, strict=True):
        assert needs_gradient(result) == needs_gradient(exact) or (
            needs_gradient(result) and result.numel() == 0
        )
    upstream = {
        i: laid_out(whole_numbers_like(result), layout)
        for i, result in enumerate(results)
        if needs_gradient(exact_results[i]) and i not in unused
    }
    if not upstream:
        return
    actual = gradients(results, leaves, upstream)
    exact = gradients(exact_results, exact_leaves, upstream)
    # Adding zero makes all zeros positive.
    assert_same_bits(
        [a + 0 for a in actual], [e.to(a.dtype) + 0 for a, e in zip(actual, exact, strict=True)]
    )


def check(function, reference, inputs, **options):
    check_values(function, reference, inputs)
    check_gradients(function, reference, inputs, **options)


def check_second_order(function, inputs):
    def differentiable(*leaves):
        return tuple(x for x in listed(function(list(leaves))) if needs_gradient(x))

    leaves = as_leaves(inputs, exact=True)
    assert torch.autograd.gradcheck(differentiable, leaves)
    assert torch.autograd.gradgradcheck(differentiable, leaves)


@contextlib.contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_thread_counts(function, reference, inputs):
    """With gradients whose sums round, so that another order of summing would show."""
    leaves = as_leaves(inputs)
    results = enumerate(listed(function(leaves)))
    upstream = {i: torch.randn_like(x) for i, x in results if needs_gradient(x)}
    runs = []
    for count in (1, 1, 2, 3, 7):
        with using_threads(count):
            results = listed(function(leaves))
            runs.append([*results, *gradients(results, leaves, upstream)])
    for run in runs[1:]:
        assert_same_bits(run, runs[0])
    with using_threads(3):
        check(function, reference, inputs)
