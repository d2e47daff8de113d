"""Notes what an engine with latent attention rounded and selected, for `replay_latent`."""

import os
import pickle

import torch

from dsa_backend import serving
from dsa_kv_cache import read_latent


def note(kind, *fields):
    if os.environ.get("DSA_TEST_TRACE_LATENT"):
        with open(os.environ["DSA_TEST_TRACE"], "ab", buffering=0) as trace:
            trace.write(pickle.dumps((kind, [field.float().numpy() for field in fields])))


def install():
    """Each wrapper calls the backend's own function, and only looks on."""
    from dsa_backend.vllm import indexer  # after the stand-ins, whose operators it binds

    select, attend, merge = serving.select, serving.attend_latent, indexer.keep_global_top_k
    finish, unmerged = serving.attend_and_project, []

    def traced_select(segments, q, weights, pages, indices, **options):
        selections = select(segments, q, weights, pages, indices, **options)
        for segment in segments:
            if options.get("return_scores"):
                unmerged.append(q[segment.rows])
            else:
                note("selections", q[segment.rows], indices[segment.rows])
        return selections

    def traced_merge(indices, scores, group, interleave, implementation):
        merge(indices, scores, group, interleave, implementation)
        turns = indices // interleave * group.world_size + group.rank_in_group
        positions = (turns * interleave + indices % interleave).where(indices >= 0, -1)
        note("selections", unmerged.pop(), group.all_gather(positions, dim=1))

    def traced_attend(segments, q, pages, *rest, **options):
        kind = "invariant" if options.get("batch_invariant") else "dependent"
        print(f"ran a batch-{kind} attention")
        for segment in segments if pages.dtype == torch.uint8 else ():
            _note_latest_rows(pages, segment.block_table, segment.requests, segment.ends)
        for segment, window in zip(segments, options.get("windows", ()), strict=False):
            _note_latest_rows(window.pages, window.block_table, segment.requests, window.ends)
        return attend(segments, q, pages, *rest, **options)

    def traced_finish(decodes, q, pages, *rest, **options):
        if pages.dtype == torch.uint8:
            _note_latest_rows(pages, decodes.block_table, decodes.requests, decodes.ends)
        return finish(decodes, q, pages, *rest, **options)

    serving.select, serving.attend_latent = traced_select, traced_attend
    serving.attend_and_project = traced_finish
    indexer.keep_global_top_k = traced_merge


def _note_latest_rows(pages, table, requests, ends):
    """Every cached row is the last that some query sees."""
    positions, size = (ends[ends > 0] - 1).long(), pages.shape[1]
    slots = table[requests[ends > 0], positions // size] * size + positions % size
    note("rows", read_latent(pages, slots))
