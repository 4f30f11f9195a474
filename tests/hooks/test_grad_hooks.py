import pytest
import torch

from gradhooks import HookError, register_grad_hook


@pytest.mark.parametrize("leaf", [True, False])
def test_hooks_chain_in_order(leaf):
    x = torch.ones(2, requires_grad=True)
    y = x if leaf else x * 1
    seen = []
    register_grad_hook(y, lambda grad: grad + 1)
    register_grad_hook(y, lambda grad: seen.append(grad.tolist()))
    register_grad_hook(y, lambda grad: grad * 10)
    y.sum().backward()
    assert seen == [[2, 2]]
    assert x.grad.tolist() == [20, 20]


def test_hook_runs_before_accumulation():
    x = torch.ones(1, requires_grad=True)
    x.grad = torch.tensor([100.0])
    register_grad_hook(x, lambda grad: grad * 2)
    x.sum().backward()
    assert x.grad.item() == 102


def test_double_backward_runs_the_hook_and_differentiates_it():
    x = torch.tensor(2.0, requires_grad=True)
    register_grad_hook(x, lambda grad: grad * 10)
    (first,) = torch.autograd.grad(x**3, x, create_graph=True)
    first.backward()
    assert (first.item(), x.grad.item()) == (10 * 12, 10 * 10 * 12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda grad: grad[:1], r"shape torch.Size\(\[1\]\) for a gradient of shape torch.Size\(\[2\]\)"),
        (lambda grad: grad.double(), "dtype torch.float64 for a gradient of dtype torch.float32"),
        (lambda grad: grad.to("meta"), "device meta"),
        (lambda grad: grad.to_sparse(), "layout"),
        (lambda grad: 1.0, "float, not a tensor"),
    ],
)
def test_a_wrong_result_names_the_hook(change, message):
    def culprit(grad):
        return change(grad)

    x = torch.ones(2, requires_grad=True)
    register_grad_hook(x, culprit)
    with pytest.raises(HookError, match=f"culprit returned {message}"):
        x.sum().backward()
    assert x.grad is None


def test_unusable_arguments():
    with pytest.raises(HookError, match="requires_grad=False"):
        register_grad_hook(torch.ones(1), print)
    with pytest.raises(HookError, match="tensor first, not Linear"):
        register_grad_hook(torch.nn.Linear(1, 1), print)
    with pytest.raises(HookError, match="function second"):
        register_grad_hook(torch.ones(1, requires_grad=True), None)


def test_removal_from_inside_a_hook_takes_effect_at_once():
    x = torch.ones(1, requires_grad=True)
    answers = []
    first = register_grad_hook(
        x, lambda grad: answers.extend([first.remove(), first.remove(), second.remove()])
    )
    second = register_grad_hook(x, lambda grad: grad * 100)
    with register_grad_hook(x, lambda grad: grad * 2):
        x.sum().backward()
    x.sum().backward()
    assert answers == [True, False, True]
    assert x.grad.item() == 2 + 1


def test_an_unused_output_has_no_gradient_to_hook():
    x = torch.ones(2, requires_grad=True)
    used, unused = x.unbind()
    register_grad_hook(unused, lambda grad: grad * 2)
    used.backward()
    assert x.grad.tolist() == [1, 0]
