"""Runs every op's plan with guard bytes around each buffer that it writes."""

import dataclasses
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_tileops import Declined, fusing
from torch_tileops.integrations import switch
from torch_tileops.integrations.overrides import OVERRIDES
from torch_tileops.runtime import dispatch, geometry, kernels, wire
from torch_tileops.runtime.plan import Plan, Reference, Source, TensorMap, flatten
from torch_tileops.runtime.registry import OPS

GUARD_BYTES = 256
FILL = 0xFF  # NaN in every float dtype, which shows a buffer that is read before it is written.


class Guarded(TorchDispatchMode):
    """The launcher allocates buffers itself, so these are handed to it as further arguments."""

    def __init__(self, gpu=None):
        super().__init__()
        self.gpu, self.guards, self.kernels = gpu, [], set()
        self.sms = None
        """If given, calls are planned for so many multiprocessors."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        namespace, _, name = func.name().partition("::")
        if func is torch.ops.aten.stack.default and "cat" in switch.chosen():
            tensors, dim = (*args, 0)[:2]
            with self:  # ATen's would call `cat` unseen.
                return torch.cat([x.unsqueeze(dim) for x in tensors], dim)
        if namespace != "tileops" and name not in switch.chosen():
            return func(*args, **(kwargs or {}))
        op = (OPS if namespace == "tileops" else OVERRIDES)[name]
        args = op.complete(args, kwargs or {})
        if op.steps:
            with self:
                return op.steps(*args)
        device = dispatch.device_of(geometry.tensors_in(args))
        gpu = self.gpu or geometry.installed_gpu(device.index)
        plan = dispatch.plan_call(op, args, gpu._replace(sms=self.sms or gpu.sms))
        if not isinstance(plan, Plan):
            return self.decline(op, args) if namespace == "tileops" else op.call(*args)
        results, schema = self.run(op, plan, args, device), op.formal_schema
        if any(str(result.type) == "List[Tensor]" for result in schema.returns):
            return results
        if any(result.alias_info for result in schema.returns):
            results += [x for x, f in zip(args, schema.arguments, strict=True) if f.alias_info]
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def decline(self, op, args):
        return op.call(*args)

    def run(self, op, plan, args, device):
        slots = [x for pair in zip(args, op.is_run_time, strict=True) for x in _slots(*pair)]
        buffers = [b and self._allocate(b, device) for b in (*plan.outputs, *plan.scratch)]
        launches = [
            launch._replace(params=[_as_argument(p, len(slots)) for p in flatten(launch.params)])
            for launch in plan.launches
        ]
        gpu, index = geometry.installed_gpu(device.index), device.index or 0
        loaded = [kernels.kernel(launch.kernel, gpu, index, op.name) for launch in launches]
        self.kernels.update(launch.kernel for launch in launches)
        words = wire.encode(Plan(plan.route, (), launches), loaded)
        torch.ops._tileops.run(slots + [slots[0] if b is None else b for b in buffers], words)
        return buffers[: len(plan.outputs)]

    def _allocate(self, buffer, device):
        shape, strides, dtype = buffer
        span = torch.empty_strided(shape, strides, dtype=dtype, device="meta").untyped_storage()
        size = span.nbytes() + 2 * GUARD_BYTES
        memory = torch.full((size,), FILL, dtype=torch.uint8, device=device)
        self.guards += memory[:GUARD_BYTES], memory[-GUARD_BYTES:]
        start = GUARD_BYTES // dtype.itemsize
        return memory.new_empty(0, dtype=dtype).set_(
            memory.untyped_storage(), start, shape, strides
        )

    def check(self):
        guards, self.guards = self.guards, []
        assert not guards or (torch.cat(guards) == FILL).all(), "a guard byte was written"


class Unguarded(Guarded):
    """Each buffer is an allocation of its own, so that a sanitizer knows where it ends."""

    def _allocate(self, buffer, device):
        return torch.empty_strided(*buffer[:2], dtype=buffer.dtype, device=device)


class Planning(Unguarded):
    """Runs nothing, and so takes meta tensors. It only notes the kernels."""

    def __init__(self, gpu):
        super().__init__(gpu)
        self.patches, self.launched = [], []

    def __enter__(self):
        self.patches.append(mock.patch.object(fusing, "has_kernels", lambda _: True))
        self.patches[-1].start()
        return super().__enter__()

    def __exit__(self, *error):
        self.patches.pop().stop()
        return super().__exit__(*error)

    def decline(self, op, args):
        raise Declined(op.name)

    def run(self, op, plan, args, device):
        self.launched += [launch.kernel for launch in plan.launches]
        self.kernels.update(self.launched)
        return [buffer and self._allocate(buffer, device) for buffer in plan.outputs]


def _slots(value, is_run_time):
    """As `geometry.describe` numbers them. The launcher reads a 0-d CPU tensor as a number."""
    if isinstance(value, list):
        return [x for item in value for x in _slots(item, is_run_time)]
    if isinstance(value, torch.Tensor):
        return [value]
    if is_run_time and value is not None:
        return [torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)]
    return []


def _as_argument(param, first):
    if isinstance(param, TensorMap):
        return dataclasses.replace(param, base=_as_argument(param.base, first))
    if isinstance(param, Reference) and param.source == Source.BUFFER_ADDRESS:
        return Reference(Source.ARGUMENT_ADDRESS, first + param.index, param.offset)
    return param
