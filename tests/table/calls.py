"""Calls of Paddle's public functions that together reach its kernels. Each is an expression over `variables`."""

import contextlib
import zlib

import numpy as np
import paddle
from paddle import _C_ops as C
from paddle.nn import functional as F

from normdispatch.dtypes import narrow, round_values, widen


def _each(template, names):
    return [template.format(name) for name in names.split()]


def _lines(text):
    return [line.strip() for row in text.strip().splitlines() for line in row.split("; ")]


FLOAT_CALLS = [
    *_each(
        "paddle.{}(x)",
        """abs asinh atan ceil cos cosh erf exp expm1 floor i0 i0e i1 i1e isfinite isinf isnan round sign sin sinh
        square stanh tanh trunc mean sum prod max min amax amin logsumexp argmax argmin argsort sort nansum median
        nanmedian std var tril triu trace cumsum logcumsumexp nonzero unstack unbind zeros_like angle conj diagonal diag
        diag_embed flatten assign cummax cummin mode neg""",
    ),
    *_each("paddle.{}(u)", "acos asin atanh erfinv logit tan"),
    *_each("paddle.{}(p)", "log log2 log10 log1p sqrt rsqrt reciprocal digamma lgamma gammaln"),
    *_each(
        "paddle.{}(x, p)",
        """add subtract multiply divide maximum minimum fmax fmin atan2 copysign heaviside remainder floor_divide kron
        dist equal not_equal less_than less_equal greater_than greater_equal isclose allclose equal_all logical_and
        logical_or logical_xor dot""",
    ),
    *_each(
        "F.{}(x)",
        """relu relu6 gelu elu celu selu silu swish mish sigmoid log_sigmoid softplus softsign softshrink hardshrink
        hardsigmoid hardswish hardtanh tanhshrink thresholded_relu leaky_relu softmax log_softmax normalize
        label_smooth""",
    ),
    *_each("paddle.linalg.{}(square)", "inv det slogdet cholesky eigvalsh svdvals matrix_rank"),
    *_each("F.interpolate(image, [8, 5], mode='{}')", "nearest bilinear bicubic"),
    *_each(
        "step('{}')",
        "SGD Momentum Adam AdamW Adamax Adagrad Adadelta RMSProp Lamb NAdam RAdam Rprop ASGD",
    ),
    *_lines(
        """
        paddle.logical_not(x); paddle.acosh(p + 1); paddle.polygamma(p, 1); paddle.gammaincc(p.detach(), p)
        paddle.pow(p, 2.5)
        paddle.pow(p, x); paddle.scale(x, 2, 1); paddle.clip(x, -0.5, 0.5); paddle.lerp(x, y, u)
        paddle.add_n([x, y, p])
        paddle.cumprod(p, 1); paddle.increment(x[0, :1] * 1); x + x[0]; x.astype('float64'); x.astype('int32')
        x @ y.T; paddle.bmm(batch, batch.transpose([0, 2, 1])); paddle.mv(x, y[0]); paddle.addmm(square, x, y.T)
        paddle.baddbmm(batch[:, :, :3], batch, batch.transpose([0, 2, 1])); paddle.linalg.multi_dot([x, y.T, x])
        paddle.einsum('ij,kj->ik', x, y); paddle.cross(x[:, :3], y[:, :3]); paddle.linalg.matrix_power(square, 2)
        paddle.linalg.solve(square, x); paddle.linalg.triangular_solve(square, x)
        paddle.linalg.cholesky_solve(x, square)
        paddle.linalg.svd(x)[1]; paddle.linalg.eigh(square)[0]; paddle.matmul(*paddle.linalg.qr(x))
        paddle.linalg.lu_unpack(*paddle.linalg.lu(square))
        paddle.linalg.lu_solve(x, *paddle.linalg.lu(square)); paddle.linalg.matrix_rank(square, tol=p[0, :1].detach())
        paddle.linalg.matrix_rank(square, atol=0.1, rtol=0.1); paddle.linalg.norm(x, 3, 1)
        paddle.linalg.norm(x, 'fro', [0, 1])
        paddle.renorm(x, 2, 0, 1); C.squared_l2_norm(x); C.l1_norm(x); C.mean_all(x); C.clip_by_norm(x.detach(), 1.0)
        paddle.concat([x, y]); paddle.stack([x, y]); paddle.split(x, 2); paddle.split(x, [1, 3]); paddle.tile(x, [2, 1])
        paddle.expand(x, [2, 4, 6]); paddle.expand_as(x[0], y); paddle.broadcast_tensors([x, y[0]])
        paddle.meshgrid(x[0], y[0])
        paddle.flip(x, 0); paddle.roll(x, 1); paddle.crop(x, [2, 2], [1, 1]); x.T * 1; x[::-1, 1:5:2] * 1
        x.reshape([-1]); x.unsqueeze(0).squeeze(0)
        paddle.gather(x, rows); paddle.gather_nd(x, rows[:, None]); paddle.index_select(x, rows)
        paddle.index_sample(x, columns)
        paddle.take_along_axis(x, columns, 1); paddle.put_along_axis(x, columns, y[:, :2], 1)
        paddle.scatter(x, rows, y[:3])
        paddle.scatter_nd_add(x, rows[:, None], y[:3]); paddle.index_add(x, rows, 0, y[:3])
        paddle.index_put(x, (rows,), y[:3])
        paddle.masked_select(x, mask); paddle.masked_fill(x, mask, 2.0); paddle.where(mask, x, y)
        paddle.multiplex([x, y], labels[:, None].astype('int32') % 2)
        paddle.repeat_interleave(x, 2, 0); paddle.repeat_interleave(x, labels + 1, 0)
        paddle.reduce_as(x, y[0].detach())
        paddle.topk(x, 2); paddle.kthvalue(x, 2); paddle.unique(x.detach()); paddle.unique_consecutive(x.detach())
        paddle.searchsorted(x.sort(), y); paddle.histogram(x.detach(), 4, -4, 4)
        paddle.bincount(labels, p[:, 0].detach())
        (x * 1).fill_(2); (square * 1).fill_diagonal_(2); square.fill_diagonal_tensor(x[:, 0].detach())
        assigned(x, y[0]); assigned(x, 2.0)
        paddle.full([3], 2, dtype); paddle.eye(3, dtype=dtype); paddle.arange(5, dtype=dtype)
        paddle.linspace(0, 1, 5, dtype)
        paddle.logspace(0, 1, 5, dtype=dtype); paddle.full([2], x[0, :1].detach(), dtype); paddle.tril_indices(3, 3)
        paddle.triu_indices(3, 3)
        F.pad(x, [1, 1, 0, 2]); F.pad(image, [1, 1, 2, 0], 'reflect'); F.unfold(image, 2)
        F.fold(F.unfold(image, 2), [6, 6], 2)
        F.pixel_shuffle(image, 2); F.pixel_unshuffle(image, 2); F.channel_shuffle(image, 2); F.temporal_shift(image, 2)
        F.maxout(image, 2)
        F.conv2d(image, filters); F.conv2d_transpose(image, filters); F.conv3d(volume, filters[..., None])
        F.conv3d_transpose(volume, filters[..., None])
        C.depthwise_conv2d(image, filters[:, :1], [1, 1], [0, 0], 'EXPLICIT', 4, [1, 1], 'NCHW')
        F.conv2d_transpose(image, filters[:, :1], groups=4)
        paddle.vision.ops.deform_conv2d(image, offsets / 9, filters, mask=offsets[:, :9])
        F.avg_pool2d(image, 2); F.max_pool2d(image, 2); F.avg_pool3d(volume, 2); F.lp_pool2d(image, 2, 2)
        F.adaptive_avg_pool2d(image, 4)
        F.max_unpool2d(*F.max_pool2d(image, 2, return_mask=True), 2)
        F.max_unpool3d(*F.max_pool3d(volume, 2, return_mask=True), 2)
        F.fractional_max_pool2d(image, 3, random_u=0.3); F.fractional_max_pool3d(volume, 2, random_u=0.3)
        F.interpolate(batch, [9], mode='linear', data_format='NCW')
        F.interpolate(volume, [5, 5, 5], mode='trilinear', data_format='NCDHW')
        F.interpolate(image, [3, 3], mode='bilinear', antialias=True)
        F.grid_sample(image, image[..., :2].tanh()); F.affine_grid(batch[:, :2, :3], [2, 1, 3, 3])
        F.prelu(image, p[:, 0])
        F.layer_norm(x, 6, p[0], y[0]); F.group_norm(image, 2, weight=p[:, 0], bias=y[:, 0]); F.instance_norm(image)
        F.batch_norm(image, *statistics, p[:, 0], y[:, 0], training=True)
        F.batch_norm(image, *statistics, p[:, 0], y[:, 0])
        C.spectral_norm(x, p[:, 0].detach(), p[0].detach(), 0, 1, 1e-12)
        C.affine_channel(image, p[:, 0], y[:, 0], 'NCHW')
        F.embedding(labels, x); F.embedding(labels, x, scale_grad_by_freq=True); F.bilinear(x, y, image[0])
        F.linear(x, y.T, p[:, 0])
        F.cross_entropy(x, labels); F.nll_loss(x, labels); F.binary_cross_entropy(u, mask.astype(dtype))
        F.kl_div(x, p.detach())
        F.binary_cross_entropy_with_logits(x, mask.astype(dtype))
        C.sigmoid_cross_entropy_with_logits(x, mask.astype(dtype), None, False, -100)
        F.smooth_l1_loss(x, y); F.log_loss(u[:, :1], mask[:, :1].astype(dtype))
        C.hinge_loss(x[:, :1], mask[:, :1].astype(dtype))
        F.hsigmoid_loss(x, labels, 5, y); paddle.incubate.identity_loss(x, 'mean')
        paddle.metric.accuracy(x, labels[:, None])
        F.ctc_loss(batch, columns[:3, :1].astype('int32') % 5 + 1, rows * 0 + 2, rows * 0 + 1)
        paddle.incubate.nn.functional.swiglu(x, y); paddle.incubate.softmax_mask_fuse(image, image[:, :1].detach())
        paddle.signal.overlap_add(paddle.signal.frame(x, 3, 1), 1)
        paddle.geometric.segment_sum(x, labels.sort()); paddle.geometric.send_u_recv(x, rows, rows[::-1])
        paddle.geometric.send_uv(x, y, rows, rows)
        paddle.geometric.send_ue_recv(x, y[:3], rows, rows); paddle.vision.ops.roi_align(image, boxes, counts, 2)
        paddle.vision.ops.roi_pool(image, boxes, counts, 2)
        paddle.vision.ops.psroi_pool(image, boxes, counts, 1); paddle.vision.ops.nms(boxes)
        paddle.vision.ops.box_coder(boxes, [0.1] * 4, boxes)
        paddle.vision.ops.prior_box(image.detach(), image.detach(), [2.0])
        paddle.text.viterbi_decode(batch[..., :4], square, rows[:2] * 0 + 3)
        recurrent('LSTM'); recurrent('GRU'); step('Adam', use_multi_tensor=True)
        step('Momentum', use_multi_tensor=True)
        C.check_finite_and_unscale_([x.detach() * 1], paddle.full([1], 2.0), paddle.full([1], False))[0]
        F.sequence_mask(labels, 6, dtype); F.gather_tree(columns[None], columns[None] % 2)
        paddle.shard_index(labels[:, None], 6, 2, 0)
        C.norm(x, 1, 1e-9, False); paddle.all(mask); paddle.any(mask); paddle.bitwise_not(labels); labels & labels
        labels | labels; labels ^ labels; labels << labels; labels >> labels
        """
    ),
]

# Paddle gives these no meaning in a half type.
FULL_PRECISION_CALLS = _lines(
    """
    paddle.linalg.eigvals(square).abs().sum(); paddle.linalg.eig(square)[0].abs().sum()
    paddle.linalg.lstsq(square, x)[0]
    paddle.fft.irfft(paddle.fft.rfft(x)); paddle.fft.ifft(paddle.fft.fft(x)); paddle.complex(x, y).real()
    paddle.complex(x, y).imag()
    paddle.as_real(paddle.as_complex(x.reshape([4, 3, 2]))); paddle.nextafter(x, y); F.one_hot(labels, 6)
    """
)

# Only their shapes, their dtypes and the absence of NaN can be compared.
RANDOM_CALLS = _lines(
    """
    paddle.rand([9], dtype); paddle.randn([9], dtype); paddle.randint(0, 5, [9]); paddle.randperm(5)
    paddle.bernoulli(u); paddle.poisson(p)
    paddle.multinomial(p); paddle.standard_gamma(p); paddle.binomial(p * 0 + 3, u); (x * 1).uniform_()
    (x * 1).normal_(); (x * 1).exponential_()
    F.dropout(x); F.rrelu(x); F.gumbel_softmax(x); C.dirichlet(p.detach())
    C.truncated_gaussian_random([9], 0.0, 1.0, 0, -2.0, 2.0, x.dtype, x.place)
    """
)

# These are over `k`, `m` and `odd`, which have the narrow dtype.
INTEGER_CALLS = [
    *_each(
        "paddle.{}(k)",
        """argmax argmin argsort max min amax amin nonzero tril triu unstack unbind diag diag_embed unique
        unique_consecutive mode""",
    ),
    *_each("paddle.{}(k, m)", "maximum minimum add multiply"),
    *_lines(
        """
        F.pad(k, [1, 1, 0, 2], value=1); F.pad(k[None, None], [1, 1, 2, 0], 'reflect'); paddle.concat([k, m])
        paddle.stack([k, m])
        paddle.split(k, 2); paddle.split(k, [1, 3]); paddle.tile(k, [2, 1]); paddle.expand(k, [2, 4, 6])
        paddle.expand_as(k[0], m)
        paddle.flip(k, 0); paddle.roll(k, 1); paddle.crop(k, [2, 2], [1, 1]); paddle.gather(k, rows)
        paddle.gather_nd(k, rows[:, None])
        paddle.index_select(k, rows); paddle.index_sample(k, columns); paddle.take_along_axis(k, columns, 1)
        paddle.topk(k, 2)
        paddle.repeat_interleave(k, 2, 0); paddle.repeat_interleave(k, labels + 1, 0); paddle.kthvalue(k, 2)
        paddle.meshgrid(k[0], m[0])
        paddle.broadcast_tensors([k, m[0]]); (k[:, :4] + m[:, :4]).fill_diagonal_(1); paddle.eye(3, dtype=dtype)
        """
    ),
]
ARITHMETIC_CALLS = [
    *_each("paddle.{}(k)", "abs sign square prod trace"),
    *_each("paddle.{}(k, m)", "subtract fmax fmin kron dot"),
    *_lines(
        """
        k @ m.T; paddle.cumsum(k, 1, dtype); paddle.cumprod(k, 1); k // odd; k % odd; paddle.where(mask, k, m)
        paddle.masked_select(k, mask); paddle.scatter(k, rows, m[:3]); paddle.scatter_nd_add(k, rows[:, None], m[:3])
        paddle.searchsorted(k.sort(), m)
        """
    ),
]


def _drawn(name, *shape):
    """Values lie on a coarse grid that every float type holds, and differ, so that no tie depends on the dtype."""
    random = np.random.default_rng(zlib.crc32(name.encode()))
    count = int(np.prod(shape))
    return round_values((random.permutation(count).reshape(shape) - count / 2 + 0.25) * 4 / count, "bfloat16")


def variables(dtype):
    def of(values, dtype=dtype, trains=True):
        tensor = paddle.to_tensor(narrow(np.asarray(values, float), dtype))
        tensor.stop_gradient = not trains
        return tensor

    def assigned(target, value):
        (target := target * 1)[1] = value
        return target

    def step(name, **options):
        parameter = paddle.base.framework.EagerParamBase.from_tensor(of(_drawn("parameter", 4, 6)))
        parameter.stop_gradient = False
        optimizer = getattr(paddle.optimizer, name)(learning_rate=0.125, parameters=[parameter], **options)
        for seed in "ab":
            parameter.grad = of(_drawn(seed, 4, 6), trains=False)
            optimizer.step()
        return parameter.detach()

    def recurrent(name):
        gates = {"LSTM": 4, "GRU": 3}[name]
        shapes = [3 * gates, 6], [3 * gates, 3], [3 * gates], [3 * gates]
        weights = [of(_drawn(str(index), *shape) / 4) for index, shape in enumerate(shapes)]
        states = [of(np.zeros((1, 3, 3)))] * (gates - 2)
        masks = paddle.zeros([1], "uint8")
        return C.rnn(known["batch"], states, weights, None, masks, 0.0, False, 6, 3, 1, name, 0, False)[0]

    known = {
        "rows": paddle.to_tensor([2, 0, 3]),
        "labels": paddle.to_tensor([1, 0, 3, 2]),
        "columns": paddle.to_tensor([[0, 5], [2, 1], [4, 3], [1, 0]]),
        "counts": paddle.to_tensor([1, 1], "int32"),
        "mask": paddle.to_tensor(_drawn("mask", 4, 6) > 0),
    }
    if "float" not in dtype:
        integers = {name: np.round(_drawn(name, 4, 6) * 50) for name in "km"}
        integers["odd"] = integers["m"] // 2 * 2 + 1
        known |= {
            name: paddle.to_tensor(it > 0 if dtype == "bool" else it.astype("int64").astype(dtype))
            for name, it in integers.items()
        }
    else:
        factor = np.round(_drawn("square", 4, 4) * 2) / 4
        shapes = {"x": (4, 6), "y": (4, 6), "batch": (2, 3, 6), "image": (2, 4, 6, 6), "volume": (1, 4, 4, 4, 4)}
        known |= {
            name: of(_drawn(name, *shape))
            for name, shape in (shapes | {"filters": (4, 4, 3, 3), "offsets": (2, 18, 4, 4)}).items()
        }
        known |= {
            "p": of(round_values(_drawn("p", 4, 6) / 2 + 1.5, "bfloat16")),
            "u": of(round_values(_drawn("u", 4, 6) / 6 + 0.5, "bfloat16")),
            "square": of(factor @ factor.T + 2 * np.eye(4)),
            "boxes": of([[0, 0, 4, 4], [1, 2, 5, 5]], trains=False),
            "statistics": [of([value] * 4, trains=False) for value in (0, 1)],
        }
    return (
        known
        | {"paddle": paddle, "F": F, "C": C, "dtype": dtype}
        | {it.__name__: it for it in (assigned, step, recurrent)}
    )


def results_of(call, dtype, order=1, known=None):
    """Return the call's results and their gradients up to this order, each as its dtype and its values."""
    known = known or variables(dtype)
    leaves = [it for it in known.values() if isinstance(it, paddle.Tensor) and not it.stop_gradient]
    latest = [it for it in paddle.utils.flatten(eval(call, known)) if it is not None]
    results = list(latest)
    for level in range(order):
        if latest := [it for it in latest if not it.stop_gradient and not it.is_complex()]:
            seeds = [paddle.to_tensor(narrow(_drawn("seed", *it.shape), _name(it))) for it in latest]
            for seed in seeds:
                seed.stop_gradient = level + 1 == order
            found = paddle.grad(latest, leaves, seeds, create_graph=level + 1 < order, allow_unused=True)
            results += (latest := [it for it in found if it is not None and it._is_initialized()])
    return [(_name(it), _values(it)) for it in results]


def _name(tensor):
    return str(tensor.dtype).removeprefix("paddle.")


def _values(tensor):
    values = np.asarray(tensor.numpy())
    return values if tensor.is_complex() else widen(values)


def highest_order(call, dtype="float32"):
    """Return how often Paddle can differentiate the call, or None if this release lacks it."""
    for order in 3, 2, 1, 0:
        with contextlib.suppress(Exception):
            results_of(call, dtype, order)
            return order
    return None
