"""Inputs for the page writers, and the bytes that the format's definition gives for them."""

from dataclasses import dataclass

import torch

FP8 = torch.float8_e4m3fn
POISON = 0xFF
# Each entry is a page's dtype and width, then what is written to it.
FORMATS = {
    "latent-fp8": (torch.uint8, 656, "latent", True),
    "latent-fp8-no-rope": (torch.uint8, 656, "latent", False),
    "latent-planar": (torch.uint8, 584, "latent", False),
    "latent-bf16": (torch.bfloat16, 576, "latent", True),
    "latent-bf16-no-rope": (torch.bfloat16, 512, "latent", False),
    "index-fp8": (torch.uint8, 132, "index", False),
    "index-bf16": (torch.bfloat16, 128, "index", False),
}


@dataclass
class Problem:
    kind: str
    pool: torch.Tensor  # two layers' pages, alternating
    values: torch.Tensor
    rope: torch.Tensor | None
    slots: torch.Tensor

    @property
    def pages(self):
        return self.pool[:, 1]

    def write(self, writers):
        if hasattr(writers, "write_rows"):  # an implementation, and not the package
            writers.write_rows(self.pages, self.values, self.rope, self.slots)
        elif self.kind == "latent":
            writers.write_latent(self.pages, self.values, self.rope, self.slots)
        else:
            writers.write_index_keys(self.pages, self.values, self.slots)
        return self.pool.view(torch.uint8).cpu()

    def expected(self):
        """The pool's bytes after the write, assembled row by row."""
        pool = torch.full(self.pool.view(torch.uint8).shape, POISON, dtype=torch.uint8)
        num_pages, size, _ = self.pages.shape
        for token, slot in enumerate(self.slots.tolist()):
            if not 0 <= slot < num_pages * size:
                continue
            page, offset = pool[slot // size, 1], slot % size
            values = self.values[token].cpu()
            tail = values[:0] if self.rope is None else self.rope[token].cpu()
            if self.pool.dtype != torch.uint8:
                page[offset] = as_bytes(values.bfloat16(), tail.bfloat16())
            elif page.shape[1] == 584:
                codes, scales = quantized(values[:448], 1e-4 / 448, group=64)
                exponents = torch.cat([scales.log2() + 127, torch.zeros(1)]).to(torch.uint8)
                row = as_bytes(codes, values[448:].bfloat16())
                page.view(-1)[: size * 576].view(size, 576)[offset] = row
                page.view(-1)[size * 576 :].view(size, 8)[offset] = exponents
            elif self.kind == "latent":
                tail = tail if len(tail) else torch.zeros(64)
                page[offset] = as_bytes(*quantized(values, 1e-4), tail.bfloat16())
            else:
                key, scale = quantized(values, 1e-4 / 448)
                page.view(-1)[: size * 128].view(size, 128)[offset] = as_bytes(key)
                page.view(-1)[size * 128 :].view(size, 4)[offset] = as_bytes(scale)
        return pool


def as_bytes(*fields):
    return torch.cat([field.flatten().view(torch.uint8) for field in fields if field.numel()])


def quantized(values, least_scale, group=128):
    groups = values.double().view(-1, group)
    scales = 2 ** (groups.abs().amax(1) / 448).clamp(min=least_scale).log2().ceil()
    return (groups / scales[:, None]).float().to(FP8), scales.float()


def hard_rows(tokens, width, dtype, generator):
    """Rows of every magnitude, and rows whose largest value is at or next to a change of scale."""
    magnitudes = 2.0 ** torch.randint(-24, 20, (tokens, width // 128, 1), generator=generator)
    rows = (torch.randn(tokens, width // 128, 128, generator=generator) * magnitudes).flatten(1)
    rows[0] = 0.0
    rows[0, 1] = -0.0
    for row, largest in enumerate([446.0, 448.0, -450.0, 448.0 / 64, 512.0], start=1):
        rows[row] = largest * torch.rand(width, generator=generator) ** 8
        rows[row, ::128] = largest
    return rows.to(dtype)


def make_problem(name, *, seed=0, tokens=24, page_size=16, dtype=torch.bfloat16, device="cpu"):
    page_dtype, width, kind, has_rope = FORMATS[name]
    generator = torch.Generator().manual_seed(seed)
    num_pages = 2 * tokens // page_size + 2
    shape = (num_pages, 2, page_size, width * page_dtype.itemsize)
    pool = torch.full(shape, POISON, dtype=torch.uint8, device=device).view(page_dtype)
    slots = torch.randperm(num_pages * page_size, generator=generator)[:tokens]
    slots[-3:] = torch.tensor([-1, -page_size - 2, num_pages * page_size])
    # Columns of a wider tensor, as a fused projection gives them.
    fused = hard_rows(tokens, 640, dtype, generator).to(device)
    values = fused[:, :512] if kind == "latent" else fused[:, :128]
    slots = slots.to(device, torch.int32 if seed % 2 else torch.int64)
    return Problem(kind, pool, values, fused[:, 512:576] if has_rope else None, slots)


def far_pages(name, device):
    """Two pages, of which the second starts beyond element 2**31 of mostly untouched memory."""
    problem = make_problem(name, page_size=64, tokens=12, device=device)
    _, _, size, width = problem.pool.shape
    stride = 2**31 + 4096
    memory = torch.empty(stride + 2 * size * width, dtype=problem.pool.dtype, device=device)
    far = memory.as_strided(problem.pool.shape, (stride, size * width, width, 1))
    problem.pool = far.copy_(problem.pool)
    assert len(far) == 2 and ((problem.slots >= size) & (problem.slots < 2 * size)).any()
    return problem
