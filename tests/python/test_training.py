"""A small MoE transformer learns on Rafter as it does on transformers' own code."""

import torch
from small_models import on_rafter, small_model

import rafter.transformers  # noqa: F401

STEPS, WINDOW, VOCABULARY = 200, 10, 96


def batches(batch, length, device):
    """Walks through a fixed graph in which each token has three successors."""
    successors = torch.randint(1, VOCABULARY, (VOCABULARY, 3))
    walks = [torch.randint(1, VOCABULARY, (STEPS, batch))]
    for _ in range(length - 1):
        walks.append(successors[walks[-1], torch.randint(3, (STEPS, batch))])
    return torch.stack(walks, -1).to(device)


def loss_curve(model, data):
    """AdamW on float32 copies of the weights. Each point is the mean of WINDOW steps."""
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    masters = [weight.detach().float().clone() for weight in weights]
    optimizer = torch.optim.AdamW(masters, lr=3e-3, foreach=True)
    losses = []
    for tokens in data:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        for master, gradient in zip(masters, torch.autograd.grad(loss, weights), strict=True):
            master.grad = gradient.float()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(weights, masters)
        losses.append(loss.detach())
    return torch.stack(losses).view(-1, WINDOW).mean(1)


def test_the_loss_follows_the_stock_model(device):
    stock = small_model("qwen3_moe", device, num_experts_per_tok=2)
    for name, weight in stock.named_parameters():
        # The experts and their router have to do the learning, so a wrong gradient would show.
        weight.requires_grad_(".mlp." in name or "q_proj" in name)
    data = batches(*((16, 64) if device == "cuda" else (2, 16)), device)
    ours, theirs = (loss_curve(model, data) for model in (on_rafter(stock), stock))
    assert theirs[-1] < 0.8 * theirs[0]
    assert ((ours - theirs).abs() / theirs).max() < 0.02
