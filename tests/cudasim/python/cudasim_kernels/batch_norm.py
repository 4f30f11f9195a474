"""The ops of SyncBatchNorm, which have no CPU kernels. Statistics have at least float32, as on CUDA."""

import torch


def batch_norm_stats(input, eps):
    variance, mean = torch.var_mean(_widen(input), _other_dims(input), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    input, means, invstds, running_mean, running_var, momentum, eps, counts
):
    """`means` and `invstds` have a row for each rank."""
    counts = counts.double().unsqueeze(1)
    total = counts.sum()
    mean = (counts * means).sum(0) / total
    squares = (counts * (invstds.double() ** -2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.copy_((1 - momentum) * running_mean + momentum * mean)
    if running_var is not None:
        running_var.copy_((1 - momentum) * running_var + momentum * squares / (total - 1))
    dtype = _widen(means).dtype
    return mean.to(dtype), (squares / total + eps).rsqrt().to(dtype)


def batch_norm_elemt(input, weight, bias, mean, invstd, eps, *, out=None):
    result = _centre(input, mean) * _per_channel(_scale(invstd, weight), input)
    if bias is not None:
        result += _per_channel(bias, input)
    return result.to(input.dtype) if out is None else out.resize_(input.shape).copy_(result)


def batch_norm_backward_reduce(grad_out, input, mean, invstd, weight, input_g, weight_g, bias_g):
    """The flags say which of the gradients of the input, the weight and the bias are wanted."""
    sum_dy = _widen(grad_out).sum(_other_dims(input))
    sum_dy_xmu = (grad_out * _centre(input, mean)).sum(_other_dims(input))
    dtype = mean.dtype if weight is None else weight.dtype
    return (
        sum_dy if input_g else None,
        sum_dy_xmu if input_g else None,
        (sum_dy_xmu * invstd).to(dtype) if weight_g else None,
        sum_dy.to(dtype) if bias_g else None,
    )


def batch_norm_backward_elemt(grad_out, input, mean, invstd, weight, sum_dy, sum_dy_xmu, count):
    total = count.sum()
    through_mean = _per_channel(sum_dy / total, input)
    through_variance = _centre(input, mean) * _per_channel(invstd**2 * sum_dy_xmu / total, input)
    result = (grad_out - through_mean - through_variance) * _per_channel(_scale(invstd, weight), input)
    return result.to(input.dtype)


def _widen(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _other_dims(input):
    return [0, *range(2, input.dim())]


def _per_channel(values, input):
    return values.reshape(-1, *[1] * (input.dim() - 2))


def _centre(input, mean):
    return _widen(input) - _per_channel(mean, input)


def _scale(invstd, weight):
    return invstd if weight is None else invstd * weight


STAND_INS = {
    function.__name__: function
    for function in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    )
}
