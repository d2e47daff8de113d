"""One decode step with the bare operators over an FP8 paged cache, on a GPU or the CPU."""

import torch

import dsa_kernels
import dsa_kv_cache

HEADS, INDEX_HEADS, TOP_K, PAGE_SIZE, NUM_PAGES = 16, 64, 2048, 64, 128
LENGTHS = [5000, 300]


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, dtype=torch.bfloat16, device=device)

    fp8 = torch.float8_e4m3fn
    latent_pages = dsa_kv_cache.empty_latent_pages(NUM_PAGES, PAGE_SIZE, dtype=fp8, device=device)
    index_pages = dsa_kv_cache.empty_index_pages(NUM_PAGES, PAGE_SIZE, dtype=fp8, device=device)
    allocator = dsa_kv_cache.PageAllocator(NUM_PAGES, PAGE_SIZE)
    for request, length in enumerate(LENGTHS):
        allocator.reserve(request, length)
    block_table = allocator.block_table(range(len(LENGTHS)), device)

    # Cache every token of both requests.
    for request, length in enumerate(LENGTHS):
        positions = torch.arange(length, device=device)
        owners = torch.full_like(positions, request)
        slots = dsa_kv_cache.slot_mapping(block_table, owners, positions, PAGE_SIZE)
        dsa_kv_cache.write_latent(latent_pages, random(length, 512), random(length, 64), slots)
        dsa_kv_cache.write_index_keys(index_pages, random(length, 128), slots)

    # Each request's last token selects its keys. The weights carry every scale factor.
    batch = len(LENGTHS)
    requests = torch.arange(batch, dtype=torch.int32, device=device)
    ends = torch.tensor(LENGTHS, dtype=torch.int32, device=device)
    index_q, q_scales = dsa_kv_cache.quantize_index_queries(random(batch, INDEX_HEADS, 128))
    weights = random(batch, INDEX_HEADS).float() * q_scales * (128 * INDEX_HEADS) ** -0.5
    indices = dsa_kernels.paged_indexer_topk(
        index_q, index_pages, weights, block_table, requests, ends, TOP_K, tokens_per_request=1
    ).indices

    # It then attends to those keys only.
    q = random(batch, HEADS, 576)
    out, lse = dsa_kernels.paged_sparse_attention(
        q, latent_pages, indices, 576**-0.5, block_table, requests, lengths=ends.clamp(max=TOP_K)
    )
    for request, length in enumerate(LENGTHS):
        print(
            f"request {request}: kept {int((indices[request] >= 0).sum())} of {length} keys, "
            f"output {list(out[request].shape)}, mean LSE {lse[request].mean():.2f}"
        )


if __name__ == "__main__":
    main()
