"""PyTorch stand-ins for HiSparse's CUDA kernels and copies, and two faults in them.

A slot is `block * 64 + offset`, on the host as on the device, and block 0 holds nothing.
"""

import ctypes
import types

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.hisparse import worker
from vllm.platforms import PlatformEnum
from vllm.v1.hisparse import runtime
from vllm.v1.hisparse.backend import HiSparseBackend
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

PAGE = 64
pending_faults = set()  # each strikes once


def _strikes(fault):
    is_pending = fault in pending_faults
    pending_faults.discard(fault)
    return is_pending


def _slot(table, position):
    block = table[position // PAGE]
    return block * PAGE + position % PAGE if block > 0 else -1


def _copy_rows(host, pages, sources, slots):
    pages[slots // PAGE, slots % PAGE] = host[sources]


def _copy_bytes(sources, destinations, sizes):
    for source, destination, size in zip(sources, destinations, sizes, strict=True):
        ctypes.memmove(int(destination), int(source), int(size))


class Operators:
    @staticmethod
    def hisparse_resolve_residency(
        host, pages, hot_tables, lists, slots, contents, ages, states, capacity, most_rows, counts,
        flat_rows, rows_per_block, requests, host_tables, page, valid_counts, sources,
        destinations, copy_counts, device_tables, device_page, real_rows,
    ):  # fmt: skip
        """`contents` has each hot row's host slot, and `ages` lists the hot rows, oldest first."""
        assert page == device_page == PAGE and valid_counts is None
        assert lists.shape == slots.shape and real_rows.shape == (1,)
        assert lists.dtype == requests.dtype == real_rows.dtype == torch.int32
        slots.fill_(-1)
        copy_counts.zero_()
        requests = requests[: int(real_rows)]
        for request in requests.unique().tolist():
            if (state := int(states[request])) < 0:
                continue
            rows = (requests == request).nonzero()[:, 0].tolist()
            device_table, host_table = device_tables[state].tolist(), host_tables[request].tolist()
            wanted = {}  # by host slot, the entries that name it
            for row in rows:
                for column, position in enumerate(lists[row].tolist()):
                    if position >= 0 and (slot := _slot(device_table, position)) >= 0:
                        slots[row, column] = slot
                    elif position >= 0 and (slot := _slot(host_table, position)) >= 0:
                        wanted.setdefault(slot, []).append((row, column))
            assert len(wanted) <= most_rows <= capacity

            held, order = contents[state].tolist(), ages[state].tolist()
            kept = [place for place in order if held[place] in wanted]
            spare = [place for place in order if held[place] not in wanted]
            missing = [slot for slot in wanted if slot not in held]
            if any(held[place] >= 0 for place in spare[: len(missing)]):
                print("replaced a hot row")
            hot_table, first = hot_tables[request].tolist(), rows[0] * lists.shape[1]
            for number, (source, place) in enumerate(zip(missing, spare, strict=False)):
                destination = _slot(hot_table, place)
                assert destination >= 0
                is_stale = held[place] >= 0 and _strikes("stale_hot_row")
                sources.view(-1)[first + number] = held[place] if is_stale else source
                destinations.view(-1)[first + number] = destination
                copy_counts[rows[0] + number // lists.shape[1]] += 1
                contents[state, place] = held[place] = source
            for source, entries in wanted.items():
                for entry in entries:
                    slots[entry] = _slot(hot_table, held.index(source))
            ages[state] = torch.tensor(spare[len(missing) :] + spare[: len(missing)] + kept)
            counts += torch.tensor([len(kept), len(missing)])
        flat_rows.copy_((slots // PAGE * rows_per_block + slots % PAGE).where(slots >= 0, -1))

    @staticmethod
    def hisparse_gather_compact(host, pages, sources, slots, counts):
        listed = torch.arange(sources.shape[1]) < counts[:, None]
        _copy_rows(host, pages, sources[listed], slots[listed])

    @staticmethod
    def hisparse_gather_plan(host, pages, sources, slots, is_missing):
        sources, slots = sources[is_missing != 0], slots[is_missing != 0]
        if (sources >= PAGE).any() and _strikes("shifted_staged_page"):
            sources[-PAGE:] = sources[-PAGE:].roll(1)
        _copy_rows(host, pages, sources, slots)

    @staticmethod
    def hisparse_invalidate_written_slots(addresses, states, requests, written, height, capacity):
        for address in addresses.tolist():
            memory = (ctypes.c_int32 * (height * capacity)).from_address(address)
            contents = torch.frombuffer(memory, dtype=torch.int32).view(height, capacity)
            for state, slot in zip(states[requests].tolist(), written.tolist(), strict=True):
                if state >= 0:
                    contents[state][contents[state] == slot] = -1


class Backend(HiSparseBackend):
    stats_dtype = torch.int64

    def check_available(self):
        pass

    def pin_tensor(self, tensor):
        tensor.fill_(-1)  # NaN in every format, so that reading a row before its copy shows

    def unpin_tensor(self, tensor):
        pass

    def create_cache_ops(self, runtime):
        return Operators

    def is_current_stream_capturing(self):
        return False

    def swap_blocks_batch(self, src, dst, sizes):
        _copy_bytes(src, dst, sizes)


class _Stream:
    """Its copies are done when they are submitted."""

    def __init__(self, is_loading):
        self.is_loading = is_loading

    def submit(self, batch, count):
        print("loaded index keys" if self.is_loading else "stored index keys")
        _copy_bytes(batch.src_ptrs[:count], batch.dst_ptrs[:count], batch.sizes[:count])

    def done(self):
        return True

    def _nothing(self, *_):
        pass

    wait_for_compute = make_compute_wait = wait_for = synchronize = elapsed_seconds = _nothing


class _Copies(CopyEngine):
    def new_stream(self):
        return _Stream(not self.device_to_cpu)

    def new_batch(self, num_ops):
        return CopyBatch(*np.empty((3, num_ops), np.uint64))


class IndexKeyRuntime(DeviceRuntime):
    """For the second connector, which keeps the index keys of cached prefixes on the host."""

    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, *, device_to_cpu, **_):
        engine = _Copies()
        engine.device_to_cpu = device_to_cpu
        return engine


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


_torch = types.SimpleNamespace(**vars(torch))
_torch.empty, _torch.tensor = _unpinned(torch.empty), _unpinned(torch.tensor)
_torch.accelerator = types.SimpleNamespace(**vars(torch.accelerator))
_torch.accelerator.current_device_index = lambda: 0
runtime.torch = worker.torch = _torch
DeviceRuntimeFactory.register(PlatformEnum.CPU, __name__, "IndexKeyRuntime")
