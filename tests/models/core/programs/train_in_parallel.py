"""Take a step with a patched model under a parallel strategy, and compare it with a stock model that runs alone."""

import sys

import paddle
from paddle.distributed import fleet

import normdispatch as nd
from models.accuracy import StockRun
from models.core.mixed import Mixed, assert_our_ops_ran, images, loss_of

strategy, rank = sys.argv[1], paddle.distributed.get_rank()
seeds = [0, 0] if strategy == "tensor" else [0, 1]


def step(model, optimizer, seeds):
    for seed in seeds:
        (loss_of(model(images(seed))) / len(seeds)).backward()
    optimizer.step()


def optimizer_of(model):
    return paddle.optimizer.SGD(1.0, parameters=model.parameters())


def trained(model):
    return {name: it for name, it in model.named_parameters() if not it.stop_gradient}


def alone(model):
    step(model, optimizer_of(model), seeds)
    return trained(model)


net = Mixed()
stock = StockRun(net, alone)
nd.patch(net)
if strategy == "data":
    model, optimizer = paddle.DataParallel(net), optimizer_of(net)
else:
    config = fleet.DistributedStrategy()
    config.hybrid_configs = {"dp_degree": 1, "mp_degree" if strategy == "tensor" else "sharding_degree": 2}
    fleet.init(is_collective=True, strategy=config)
    model, optimizer = fleet.distributed_model(net), fleet.distributed_optimizer(optimizer_of(net))

# Of tensor parallelism gloo runs the set-up and the optimizer, but neither the wrapper's forward nor split layers.
step(net if strategy == "tensor" else model, optimizer, [seeds[rank]])
assert_our_ops_ran()
stock.assert_matches(trained(net))
print("matched")
