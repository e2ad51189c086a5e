"""Take a step with a patched model under a parallel strategy, and compare it with a stock model that runs alone."""

import sys

import paddle
from paddle.distributed import fleet

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import random_tensor
from models.core.mixed import Mixed, assert_our_ops_ran, images, loss_of

strategy, rank = sys.argv[1], paddle.distributed.get_rank()
seeds = [0, 0] if strategy == "tensor" else [0, 1]


def step(model, optimizer, seeds):
    for seed in seeds:
        (loss_of(model(images(seed))) / len(seeds)).backward()
    optimizer.step()


def optimizer_of(model):
    return paddle.optimizer.SGD(1.0, parameters=model.parameters())


def trained(net):
    return {name: it for name, it in net[0].named_parameters() if not it.stop_gradient}


def alone(model):
    step(model, optimizer_of(model), seeds)
    return trained(model)


def linear(cls, weight, **options):
    layer = cls(16, 16, **options)
    layer.weight.set_value(weight)
    return layer


up, down = random_tensor([16, 16], seed=1) / 4, random_tensor([16, 16], seed=2) / 4
net = paddle.nn.Sequential(Mixed(), *(linear(paddle.nn.Linear, it, bias_attr=False) for it in (up, down)))
stock = StockRun(net, alone)

if strategy == "data":
    nd.patch(net)
    model, optimizer = paddle.DataParallel(net), optimizer_of(net)
else:
    config = fleet.DistributedStrategy()
    config.hybrid_configs = {"dp_degree": 1, "mp_degree" if strategy == "tensor" else "sharding_degree": 2}
    fleet.init(is_collective=True, strategy=config)
    if strategy == "tensor":
        layers, own = fleet.meta_parallel, slice(8 * rank, 8 * rank + 8)
        net[1] = linear(layers.ColumnParallelLinear, up[:, own].clone(), has_bias=False, gather_output=False)
        net[2] = linear(layers.RowParallelLinear, down[own].clone(), has_bias=False, input_is_parallel=True)
    nd.patch(net)
    model, optimizer = fleet.distributed_model(net), fleet.distributed_optimizer(optimizer_of(net))

# The tensor-parallel wrapper broadcasts the inputs, which it cannot do on a CPU.
step(net if strategy == "tensor" else model, optimizer, [seeds[rank]])
assert_our_ops_ran()
stock.assert_matches(trained(net))
print("matched")
