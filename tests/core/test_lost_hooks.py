"""However hooks are lost or bypassed, the mean comes, or an error does."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradhooks


def evaluated_by_a_wrapper_that_is_dropped(model):
    with torch.no_grad():
        gradhooks.DataParallel(model.module)(model.module.weight[0])


def wrapped_again_and_kept(model):
    return gradhooks.DataParallel(model.module)


def trained_by_a_wrapper_that_is_dropped(model):
    gradhooks.DataParallel(model.module)(model.module.weight[0].detach()).backward()


def hooks_cleared(model):
    model.module.weight._post_accumulate_grad_hooks.clear()


def module_replaced(model):
    model.module = copy.deepcopy(model.module)


def tensors_swapped(model):
    torch.utils.swap_tensors(model.module.weight, nn.Parameter(model.module.weight.detach().clone()))


def _lose(rank, world, device, lose, after):
    model = gradhooks.DataParallel(nn.Linear(1, 1, bias=False).to(device))
    x, seen, kept = torch.tensor([1.0 + 2 * rank], device=device), [], []
    for step in range(after + 3):
        if step == after:
            kept.append(lose(model))
        model.zero_grad()
        with model.no_sync():
            model(x).backward()
        seen.append(model.module.weight.grad.item())
        model(x).backward()
        seen.append(model.module.weight.grad.item())
    assert seen == [1 + 2 * rank, 4] * (after + 3)


@pytest.mark.parametrize(
    "lose",
    [
        evaluated_by_a_wrapper_that_is_dropped,
        wrapped_again_and_kept,
        trained_by_a_wrapper_that_is_dropped,
        hooks_cleared,
        module_replaced,
        tensors_swapped,
    ],
)
def test_the_mean_comes_all_the_same(run_on, lose):
    for after in (0,) if lose is tensors_swapped else (0, 2):  # torch swaps no tensor whose node is held
        run_on(2, _lose, lose, after)


def _by_autograd_grad(rank, world, device, reduces):
    net = nn.Linear(1, 1, bias=False).to(device)
    model = gradhooks.DataParallel(net, config={"watchdog": {"check_weights_every": 5}})
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(20):
        try:
            output = model(torch.tensor([1.0 + 2 * rank], device=device))
        except gradhooks.DriftError as error:
            assert "no synchronised backward" in str(error)
            return step
        (net.weight.grad,) = torch.autograd.grad(output, net.weight)
        if reduces:
            dist.all_reduce(net.weight.grad)
        optimizer.step()


def test_steps_on_gradients_from_autograd_grad_are_noticed_unless_the_user_reduces_them(run_on):
    assert run_on(2, _by_autograd_grad, False) == [5, 5]
    assert run_on(2, _by_autograd_grad, True) == [None, None]


def _saliency(rank, world, device, in_eval_mode):
    net = nn.Linear(1, 1, bias=False).to(device)
    model, optimizer = gradhooks.DataParallel(net), torch.optim.SGD(net.parameters(), 0.1)
    model(torch.ones(1, device=device)).backward()
    optimizer.step()
    if in_eval_mode or rank == 0:
        optimizer.zero_grad()
    with pytest.raises(gradhooks.MismatchError, match=r"rank 1 ran a backward that bypassed.*no_sync"):
        (net.train(not in_eval_mode) if rank else model)(torch.ones(1, device=device)).backward()
    net.train().zero_grad()
    model(torch.tensor([1.0 + 2 * rank], device=device)).backward()
    return net.weight.grad.item()


@pytest.mark.parametrize("in_eval_mode", [False, True])
def test_one_ranks_analysis_is_not_averaged_with_its_peers_training(run_on, in_eval_mode):
    assert run_on(2, _saliency, in_eval_mode) == [2, 2]


def _copied(net):
    return {name: value.clone() for name, value in net.state_dict().items()}


def loaded_by_swapping(net):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        net.load_state_dict(_copied(net))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def loaded_by_assigning(net):
    net.load_state_dict(_copied(net), assign=True)


def layer_replaced(net):
    net[0] = copy.deepcopy(net[0])


def layer_replaced_and_then_its_weight(net):
    layer_replaced(net)
    net[0].weight = nn.Parameter(net[0].weight.detach().clone())


def _replace_and_call_directly(rank, world, device, replace, after):
    net = nn.Sequential(nn.Linear(1, 1, bias=False)).to(device)
    model, x, seen = gradhooks.DataParallel(net), torch.tensor([1.0 + 2 * rank], device=device), []
    for step in range(after + 2):
        model.zero_grad()
        if step == after:
            replace(net)
        (net if step >= after else model)(x).backward()
        seen.append(net[0].weight.grad.item())
    return seen


@pytest.mark.parametrize(
    ("replace", "after"),
    [
        (loaded_by_swapping, 0),
        (loaded_by_assigning, 0),
        (loaded_by_assigning, 3),
        (layer_replaced, 3),
        (layer_replaced_and_then_its_weight, 3),
    ],
)
def test_new_parameters_are_reduced_though_the_wrapper_is_bypassed(run_on, replace, after):
    assert run_on(2, _replace_and_call_directly, replace, after) == [[2] * (after + 2)] * 2


def _thaw_and_call_directly(rank, world, device):
    net = nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.Linear(1, 1)).to(device)
    model, x = gradhooks.DataParallel(net), torch.ones(1, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(x).backward()
    optimizer.step()
    net[0].requires_grad_()(x).backward()
    with pytest.raises(gradhooks.UnsupportedError, match="'0.weight' that was never reduced"):
        optimizer.step()


def test_a_step_on_a_gradient_that_no_hook_saw_is_an_error(run_on):
    run_on(2, _thaw_and_call_directly)
