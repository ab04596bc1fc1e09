"""Each kind of call of `torch.distributed`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional

from .common import join, own


def reductions() -> object:
    join()
    results = []
    floats = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
    for dtype in [*floats, torch.int8, torch.uint8, torch.int32, torch.int64]:
        ops = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
        ops += [ReduceOp.AVG] if dtype in floats else [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
        for op in ops:
            results.append(own(2, 3, dtype=dtype))
            dist.all_reduce(results[-1], op)
    for odd in (own(), own(0), own(4) * (1 + 2j), own(3, 5).t(), own(9) > 3):
        results.append(odd)
        dist.all_reduce(odd, ReduceOp.MAX if odd.dtype == torch.bool else ReduceOp.SUM)
    return results


def rooted() -> object:
    rank, size = join()
    root = size - 1
    shared, total, mine = own(5), own(6), torch.zeros(2)
    dist.broadcast(shared, root)
    dist.reduce(total, root)
    gathered = [torch.zeros(3) for _ in range(size)] if rank == root else None
    dist.gather(own(3), gathered, root)
    dist.scatter(mine, list(own(size, 2)) if rank == root else None, root)
    return shared, total if rank == root else None, gathered, mine


def exchanges() -> object:
    rank, size = join()
    listed, stacked = [torch.zeros(2) for _ in range(size)], torch.zeros(size * 2, 3)
    share, listed_share = torch.zeros(3), torch.zeros(4)
    even, uneven = torch.zeros(size, 2), torch.zeros(size * rank)
    works = [
        dist.all_gather(listed, own(2), async_op=True),
        dist.all_gather_into_tensor(stacked, own(2, 3), async_op=True),
        dist.reduce_scatter_tensor(share, own(3 * size), async_op=True),
        dist.reduce_scatter(listed_share, list(own(size, 4)), ReduceOp.MAX, async_op=True),
        dist.all_to_all_single(even, own(size, 2), async_op=True),
        dist.all_to_all_single(
            uneven, own(sum(range(size))), [rank] * size, list(range(size)), async_op=True
        ),
        dist.barrier(async_op=True),
    ]
    for work in reversed(works):
        work.wait()
    return listed, stacked, share, listed_share, even, uneven


def objects() -> object:
    rank, size = join()
    everyone, news, mine = [None] * size, [rank, [0.5] * rank], [None]
    dist.all_gather_object(everyone, [rank] * rank)
    dist.broadcast_object_list(news, src=1)
    dist.scatter_object_list(mine, [[other] * other for other in range(size)], src=0)
    at_root = [None] * size if rank == 1 else None
    dist.gather_object(-rank, at_root, dst=1)
    letter = [rank * 7]
    if rank < 2:
        (dist.recv_object_list if rank else dist.send_object_list)(letter, 1 - rank)
    return everyone, news, mine, at_root, letter


def messages() -> object:
    rank, size = join()
    after, before = (rank + 1) % size, (rank - 1) % size
    first, second, third = torch.zeros(2), torch.zeros(3), torch.zeros(4)
    works = [dist.isend(own(2), after, tag=1), dist.isend(own(3), after, tag=2)]
    works += [dist.irecv(second, before, tag=2), dist.irecv(first, before, tag=1)]
    works += dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, third, after), dist.P2POp(dist.isend, own(4), before)]
    )
    for work in works:
        work.wait()
    senders = []
    if rank:
        dist.send(own(1), 0, tag=9)
    else:
        senders = sorted(dist.recv(torch.zeros(1), tag=9) for _ in range(1, size))
    return first, second, third, senders


def groups() -> object:
    rank, size = join()
    pair, _ = dist.new_subgroups(2)
    ends = dist.new_group([0, size - 1])
    in_pair, at_ends, alone = own(3), own(4), own(5)
    dist.all_reduce(in_pair, group=pair)
    if rank in (0, size - 1):
        dist.broadcast(at_ends, size - 1, group=ends)
    dist.all_reduce(alone, group=dist.new_group([rank], use_local_synchronization=True))
    dist.monitored_barrier()
    return in_pair, at_ends, alone, dist.get_rank(pair), dist.get_backend(pair) == "gloo"


def sparse() -> object:
    rank, _ = join()
    tensor = torch.sparse_coo_tensor([[rank, 7, 7]], own(3, 2), (8, 2))
    dist.all_reduce(tensor)
    return tensor.to_dense()


def futures() -> object:
    join()
    start = [dist.all_reduce(own(length), async_op=True) for length in range(1, 7)]
    chained = start[0].get_future().then(lambda future: 2 * future.value()[0]).wait()
    both = torch.futures.wait_all([start[1].get_future(), start[2].get_future()])
    while not start[3].is_completed():
        pass
    polled = start[4].get_future()
    while not polled.done():
        pass
    has_ended = threading.Event()
    start[5].get_future().add_done_callback(lambda _: has_ended.set())
    has_ended.wait()
    start[5].wait()
    return chained, both, start[3].result(), polled.value(), start[5].result()


def functional_collectives() -> object:
    _, size = join()
    world = dist.group.WORLD
    total = functional.all_reduce(own(4), "sum", world)
    share = functional.reduce_scatter_tensor(own(size, 2), "sum", 0, world)
    both = functional.all_reduce_coalesced([own(1), own(2)], "max", world)
    # A result that has not been waited for can go into the next call.
    again = functional.all_gather_tensor(total, 0, world)
    return [tensor + 0 for tensor in (total, share, again, *both)]


def store() -> object:
    rank, size = join()
    shared = dist.PrefixStore("test", dist.distributed_c10d._get_default_store())
    shared.set(f"rank {rank}", str(rank * rank))
    shared.add("count", rank)
    shared.add("ready", 1)
    while shared.add("ready", 0) < size:
        pass
    return int(shared.get(f"rank {(rank + 1) % size}")), shared.add("count", 0)


def background_threads() -> object:
    """The two threads of a rank reach their calls in an order that depends on the rank."""
    rank, _ = join()
    side = dist.new_group()
    foreground, background = own(3), own(4)

    def reduce(tensor: object, group: object, is_late: bool) -> None:
        if is_late:
            time.sleep(0.02)
            sum(range(200_000))
        dist.all_reduce(tensor, group=group)

    with ThreadPoolExecutor() as pool:
        done = pool.submit(reduce, background, side, rank % 2 == 0)
        reduce(foreground, None, rank % 2 == 1)
        done.result()
        done = pool.submit(reduce, background, side, False)
        while rank == 0 and not done.done():
            pass
    return foreground, background
