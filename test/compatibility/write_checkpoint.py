"""Trains for two steps. Run as a program, it saves a release's checkpoint to the given path."""

import sys

import torch

import roundel.torch as hvd


def make_state():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    for parameter in model.parameters():
        parameter.data = torch.linspace(-1, 2, parameter.numel()).view_as(parameter)
    adam = torch.optim.Adam(model.parameters(), lr=0.1, eps=0.01)
    optimizer = hvd.DistributedOptimizer(adam, model.named_parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(model, optimizer, scheduler, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(12.0).view(4, 3).sin()).exp().sum().backward()
        optimizer.step()
        scheduler.step()


if __name__ == "__main__":
    hvd.init()
    state = make_state()
    train(**state, steps=2)
    hvd.save_checkpoint(sys.argv[1], step=2, position={"epoch": 1, "seen": [3, 4]}, **state)
