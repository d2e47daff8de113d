// Warpgroup matrix products.
//
// A product may run at any moment between its issue and the wait that covers it. It is computed
// at the issue, and two checks show that every other moment gives the same result: its shared
// operands must be unchanged at the wait, and until then its accumulators may only be moved or
// accumulated into. (Compilers emit such moves, and ptxas removes them.)
#include "decoder.hpp"
#include "formats.hpp"

namespace {

constexpr int WARPS_PER_GROUP = 4, ROWS_PER_WARP = 16;
constexpr int DEPTH_BYTES = 32, CHUNK_BYTES = 16;
constexpr int CHUNKS_PER_OCTET = 8 * DEPTH_BYTES / CHUNK_BYTES;  // an octet is eight rows

// Reads the rows (along M or N) of a tile, octet by octet. An octet comes out as [row][k], or as
// [k][row] if the operand is transposed (MN-major).
//
// Shared memory holds atoms of eight lines, each line as wide as the swizzle. A line runs along K,
// or along the rows if transposed. The descriptor's offsets are the steps between atoms:
//
//                           along the rows   along K
//   K-major, swizzled       stride           (one atom is deep enough)
//   transposed, swizzled    leading          stride
//   either, not swizzled    stride           leading
std::vector<u8> read_tile(Warp& warp, const SharedTile& tile) {
  auto field = [&](int position) { return u32(tile.descriptor >> position & 0x3fff) << 4; };
  u32 start = field(0), leading = field(16), stride = field(32);
  u32 width = std::array{16, 128, 64, 32}[tile.descriptor >> 62], per_line = width / CHUNK_BYTES;
  if (tile.descriptor >> 49 & 7) throw Fault{0, "a descriptor's base offset is unsupported"};
  std::vector<u8> bytes(tile.rows * DEPTH_BYTES);
  u8* next = bytes.data();
  for (int octet = tile.first_row / 8; octet < (tile.first_row + tile.rows) / 8; ++octet)
    for (u32 i = 0; i < CHUNKS_PER_OCTET; ++i, next += CHUNK_BYTES) {
      u32 address = start;
      if (!tile.transposed)
        address += octet * stride + i / 2 * width + i % 2 * (per_line > 1 ? CHUNK_BYTES : leading);
      else if (per_line > 1)
        address += octet / per_line * leading + octet % per_line * CHUNK_BYTES + i % 8 * width +
                   i / 8 * stride;
      else address += octet * stride + i % 8 * width + i / 8 * leading;
      address ^= (address >> 7 & (per_line - 1)) << 4;
      std::memcpy(next, locate(warp, 0, Space::SHARED, address, CHUNK_BYTES, CHUNK_BYTES),
                  CHUNK_BYTES);
    }
  return bytes;
}

// A warp's part of a register operand, as [row][k].
std::vector<u8> read_fragments(Warp& warp, const Slots& fragments) {
  std::vector<u8> bytes(ROWS_PER_WARP * DEPTH_BYTES);
  for (int i = 0; i < 4; ++i)
    for (int lane = 0; lane < LANES; ++lane) {
      int row = lane / 4 + i % 2 * 8, offset = lane % 4 * 4 + i / 2 * CHUNK_BYTES;
      std::memcpy(&bytes[row * DEPTH_BYTES + offset], &warp[fragments[i]][lane], 4);
    }
  return bytes;
}

// Decodes an operand to [octet][k][row].
template <class Format>
std::vector<float> decode_operand(const std::vector<u8>& bytes, bool transposed) {
  constexpr int SIZE = Format::BITS / 8, DEPTH = DEPTH_BYTES / SIZE;
  std::vector<float> values(bytes.size() / SIZE);
  for (size_t octet = 0; octet < values.size(); octet += 8 * DEPTH) {
    std::conditional_t<SIZE == 1, u8, u16> codes[8 * DEPTH];
    float decoded[8 * DEPTH];
    std::memcpy(codes, &bytes[octet * SIZE], sizeof codes);
    for (int i = 0; i < 8 * DEPTH; ++i) decoded[i] = Format::decode(codes[i]);
    if (transposed) std::copy_n(decoded, 8 * DEPTH, &values[octet]);
    else
      for (int k = 0; k < DEPTH; ++k)
        for (int row = 0; row < 8; ++row) values[octet + 8 * k + row] = decoded[row * DEPTH + k];
  }
  return values;
}

// Accumulator 4j + 2h + c of lane l is row 8h + l / 4, column 8j + 2 (l % 4) + c. A vector here
// is eight lanes. Every element sums over k in ascending order, then adds its accumulator.
void multiply(Warp& warp, const Slots& accumulators, const float* a, const float* b, int depth,
              float sign, bool accumulate) {
  using Floats = float __attribute__((vector_size(32)));
  using Picks = int __attribute__((vector_size(32)));
  auto load = [](const float* source) {
    Floats values;
    std::memcpy(&values, source, sizeof values);
    return values;
  };
  for (int h = 0; h < 2; ++h) {
    Floats rows[DEPTH_BYTES][4];
    for (int k = 0; k < depth; ++k)
      for (int quarter = 0; quarter < 4; ++quarter)
        rows[k][quarter] = sign * __builtin_shuffle(load(a + 8 * (h * depth + k)),
                                                    Picks{0, 0, 0, 0, 1, 1, 1, 1} + 2 * quarter);
    for (size_t j = 0; j < accumulators.size() / 4; ++j) {
      Floats sums[2][4] = {};
      for (int k = 0; k < depth; ++k) {
        Floats columns = load(b + 8 * (j * depth + k));
        Floats even = __builtin_shuffle(columns, Picks{0, 2, 4, 6, 0, 2, 4, 6});
        Floats odd = __builtin_shuffle(columns, Picks{1, 3, 5, 7, 1, 3, 5, 7});
#pragma GCC unroll 4
        for (int quarter = 0; quarter < 4; ++quarter) {
          sums[0][quarter] += rows[k][quarter] * even;
          sums[1][quarter] += rows[k][quarter] * odd;
        }
      }
      float products[2][LANES];
      std::memcpy(products, sums, sizeof sums);
      for (int c = 0; c < 2; ++c) {
        Register& target = warp[accumulators[4 * j + 2 * h + c]];
        if (!accumulate) target.fill(0);
        for (int lane = 0; lane < LANES; ++lane)
          target[lane] = Float32::encode(Float32::decode(target[lane]) + products[c][lane]);
      }
    }
  }
}

u64 uniform(const Register& values, u64 bits = ~0ull) {
  for (int lane = 1; lane < LANES; ++lane)
    if ((values[lane] ^ values[0]) & bits) throw Fault{lane, "an operand differs between lanes"};
  return values[0] & bits;
}

template <class Format>
Handler decode_product(Decoder& op) {
  constexpr int DEPTH = DEPTH_BYTES * 8 / Format::BITS;
  Slots accumulators = op.group(0), a = op.group(1);
  int columns = 2 * accumulators.size();
  bool a_is_shared = a.size() == 1, can_transpose = Format::BITS == 16;
  require(op.take(text("m64n", columns, "k", DEPTH).c_str()) && (a_is_shared || a.size() == 4));
  require(op.count() == 6 + can_transpose * (1 + a_is_shared));
  bool transpose_a = can_transpose && a_is_shared && op.constant(6);
  bool transpose_b = can_transpose && op.constant(op.count() - 1);
  float sign = int32_t(op.constant(4)) * int32_t(op.constant(5));
  op.instruction.kind = Instruction::PRODUCT;
  return [=, instruction = &op.instruction, b = op.slot(2), accumulate = op.slot(3)](Warp& warp,
                                                                                     Mask) {
    Warpgroup& group = warp.block->warpgroups[warp.index / WARPS_PER_GROUP];
    size_t position = warp.products.issued++ - group.completed;
    if (position == group.products.size()) {
      SharedTile tile{uniform(warp[b]), transpose_b, 0, columns, {}};
      tile.bytes = read_tile(warp, tile);
      group.products.push_back(
          {instruction, 0, {tile}, decode_operand<Format>(tile.bytes, transpose_b)});
    }
    Product& product = group.products[position];
    if (product.instruction != instruction || product.tiles[0].descriptor != uniform(warp[b]))
      throw Fault{0, "the warps of the warpgroup disagree about this wgmma or its B descriptor"};
    if (a_is_shared) {
      SharedTile tile{uniform(warp[a[0]]),
                      transpose_a,
                      warp.index % WARPS_PER_GROUP * ROWS_PER_WARP,
                      ROWS_PER_WARP,
                      {}};
      if (product.tiles.size() > 1 && product.tiles[1].descriptor != tile.descriptor)
        throw Fault{0, "the warps of the warpgroup disagree about the A descriptor"};
      tile.bytes = read_tile(warp, tile);
      product.tiles.push_back(std::move(tile));
    }
    auto rows = decode_operand<Format>(
        a_is_shared ? product.tiles.back().bytes : read_fragments(warp, a), transpose_a);
    multiply(warp, accumulators, rows.data(), product.b.data(), DEPTH, sign,
             uniform(warp[accumulate], 1));
    ++product.warps_issued;
    for (int slot : accumulators) warp.written_by[slot] = warp.products.issued;
    return true;
  };
}

// mma.sync.m16n8k16 on BF16. Its fragments are those of one warp's part of a wgmma.
Handler decode_warp_product(Decoder& op) {
  op.ignore({"sync", "aligned", "row", "col"});
  require(op.take("m16n8k16") && op.take("f32") && op.take("bf16") && op.take("bf16") &&
          op.take("f32"));
  op.instruction.members = Instruction::WHOLE_WARP;
  return [d = op.group(0), a = op.group(1), b = op.group(2), c = op.group(3)](Warp& warp, Mask) {
    auto rows = decode_operand<BFloat16>(read_fragments(warp, a), false);
    auto columns = decode_operand<BFloat16>(read_fragments(warp, {b[0], b[0], b[1], b[1]}), false);
    Register added[] = {warp[c[0]], warp[c[1]], warp[c[2]], warp[c[3]]};
    for (int i = 0; i < 4; ++i) warp[d[i]] = added[i];
    multiply(warp, d, rows.data(), columns.data(), 16, 1, true);
    return true;
  };
}

// One warp's wait completes the product for its whole warpgroup. CUTLASS relies on that when a
// single thread releases a buffer.
bool wait_for_products(Warp& warp, size_t pending) {
  Warpgroup& group = warp.block->warpgroups[warp.index / WARPS_PER_GROUP];
  u64 required = warp.products.required(pending);
  for (; group.completed < required; ++group.completed, group.products.pop_front()) {
    const Product& product = group.products.front();
    if (product.warps_issued < WARPS_PER_GROUP) return false;
    for (const SharedTile& tile : product.tiles)
      if (read_tile(warp, tile) != tile.bytes)
        throw Fault{
            0, text("shared operand ", &tile == &product.tiles[0] ? "B" : "A",
                    " changed between this wait and its wgmma at ", product.instruction->location)};
  }
  warp.products.completed = std::max(warp.products.completed, required);
  return true;
}

}  // namespace

void track_accumulators(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (instruction.operands.empty()) return;
  u64 latest = 0;
  for (size_t i = 1; i < instruction.operands.size(); ++i)
    for (int slot : instruction.operands[i]) latest = std::max(latest, warp.written_by[slot]);
  if (latest > warp.products.completed && instruction.kind != Instruction::MOVE)
    throw Fault{first_lane(lanes), "an accumulator is read before the wait for its wgmma"};
  for (int slot : instruction.operands[0]) warp.written_by[slot] = latest;
}

Handler decode_wgmma(Decoder& op) {
  if (op.is("mma")) return decode_warp_product(op);
  if (!op.is("wgmma")) return {};
  op.ignore({"sync", "aligned"});
  op.instruction.members = Instruction::WHOLE_WARP;
  if (op.take("fence")) return [](Warp&, Mask) { return true; };
  if (op.take("commit_group")) return [](Warp& warp, Mask) { return warp.products.commit(), true; };
  if (op.take("wait_group"))
    return
        [pending = op.constant(0)](Warp& warp, Mask) { return wait_for_products(warp, pending); };
  require(op.take("mma_async") && op.take("f32"));
  Type a = op.take_type(), b = op.take_type();
  require(a.kind == b.kind && (a.kind == Type::BF16 || a.kind == Type::E4M3));
  return a.kind == Type::BF16 ? decode_product<BFloat16>(op) : decode_product<FloatE4M3>(op);
}
